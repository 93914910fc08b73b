"""The wire format of POST /v1/encode."""

from dataclasses import asdict
from typing import Any, Self

import pybase64
from fastapi import Response
from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import to_json

from raypool.media.embeddings import embeddings_file
from raypool.protocol.media import Kind
from raypool.results import EncodedImage


class EncodeRequest(BaseModel):
    """The body of POST /v1/encode."""

    model_config = ConfigDict(extra="forbid")

    images: list[str] = []
    videos: list[str] = []
    audio: list[str] = []
    documents: list[str] = []
    return_rows: bool = False
    model: str | None = None

    @model_validator(mode="after")
    def _has_any(self) -> Self:
        if not any(self.sources.values()):
            raise ValueError("images, videos, audio or documents must have at least 1 item")
        return self

    @property
    def sources(self) -> dict[Kind, list[str]]:
        return {
            "image": self.images,
            "video": self.videos,
            "audio": self.audio,
            "document": self.documents,
        }


def encode_response(images: list[EncodedImage]) -> Response:
    def entry(image: EncodedImage) -> dict[str, Any]:
        fields = {"key": image.key, "layout": asdict(image.layout), "source": image.source}
        if image.rows is not None:
            fields["rows"] = pybase64.b64encode_as_string(embeddings_file(image.rows))
        return fields

    return Response(to_json({"data": [*map(entry, images)]}), media_type="application/json")
