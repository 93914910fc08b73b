"""The wire format of POST /v1/encode."""

from dataclasses import asdict
from typing import Any

import pybase64
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from raypool.media.embeddings import embeddings_file
from raypool.results import EncodedImage


class EncodeRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    images: list[str] = Field(min_length=1)
    return_rows: bool = False
    model: str | None = None


def encode_response(images: list[EncodedImage]) -> Response:
    def entry(image: EncodedImage) -> dict[str, Any]:
        fields = {"key": image.key, "layout": asdict(image.layout), "source": image.source}
        if image.rows is not None:
            fields["rows"] = pybase64.b64encode_as_string(embeddings_file(image.rows))
        return fields

    return Response(to_json({"data": [*map(entry, images)]}), media_type="application/json")
