"""A prompt as a list of chunks, in the shape of Tinker's `ModelInput`."""

import os
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, StrictInt, TypeAdapter, ValidationError

from raypool.errors import BadRequestError
from raypool.media.sources import ImageSource
from raypool.protocol.media import MODALITIES, Modality


class _Chunk(BaseModel):
    # `from_attributes` lets a caller pass Tinker's own chunk objects.
    model_config = ConfigDict(frozen=True, extra="forbid", from_attributes=True)


class TextChunk(_Chunk):
    """A chunk of text that is already tokenized."""

    type: Literal["encoded_text"]
    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]]


class _ImageChunk(_Chunk):
    format: str | None = None
    """Ignored, because the file's bytes tell its format."""
    expected_tokens: StrictInt | None = None
    type: str

    @property
    def modality(self) -> Modality:
        return next(each for each in MODALITIES if self.type.startswith(each))


class ImageChunk(_ImageChunk):
    """A chunk that holds the file of an image, a video or an audio clip."""

    type: Literal["image", "video", "audio"]
    data: Any

    @property
    def source(self) -> ImageSource:
        """The file, in a form that `sources.read` takes. JSON carries the file as bare base64."""
        is_bare = isinstance(self.data, str) and self.data[:5].lower() != "data:"
        return f"data:;base64,{self.data}" if is_bare else self.data


class PointerChunk(_ImageChunk):
    """A chunk that names an image, a video or an audio clip by its URL or path."""

    type: Literal["image_asset_pointer", "video_asset_pointer", "audio_asset_pointer"]
    location: str | os.PathLike[str]

    @property
    def source(self) -> Any:
        return self.location


Chunk: TypeAlias = TextChunk | ImageChunk | PointerChunk
_CHUNKS = TypeAdapter(list[Annotated[Chunk, Field(discriminator="type")]])


def parse_chunks(chunks: Any) -> list[Chunk]:
    """Validate a list of chunks, or a dict or an object that has the list as `chunks`."""
    held = chunks.get("chunks") if isinstance(chunks, dict) else getattr(chunks, "chunks", chunks)
    try:
        return _CHUNKS.validate_python(held)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join(map(str, ("chunks", *problem["loc"][:1], *problem["loc"][2:])))
        raise BadRequestError(f"{where}: {problem['msg']}", param=where) from None
