"""What a job is asked to do."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from raypool.storage.files import Location

DPI = 144
ERROR_RATE, ERROR_SAMPLE = 0.5, 50
_USUAL_NAMES = {
    "id": ("id", "custom_id"),
    "image": ("image", "images"),
    "video": ("video", "videos"),
    "audio": ("audio", "audios"),
}


def plain_name(header: object) -> str:
    """Letter case and spaces do not tell columns apart."""
    return re.sub(r"[\s_-]+", "_", str(header).strip("\ufeff").strip().casefold())


def portable(location: Location) -> str:
    """Absolute, except in the copy of a working folder that Ray makes for each submit."""
    return re.sub("^/.*/runtime_resources/working_dir_files/[^/]+", ".", str(location))


def beyond_text(params: Mapping[str, Any]) -> bool:
    """Whether a request asks for more than one text."""
    wants = params.get("logprobs") or params.get("return_token_ids")
    return bool(wants) or params.get("prompt_logprobs") is not None or (params.get("n") or 1) != 1


@dataclass(frozen=True)
class Columns:
    """The input's names for its columns, where they are not the usual ones."""

    id: str | None = None
    prompt: str | None = None
    image: tuple[str, ...] = ()
    messages: str | None = None
    keep: tuple[str, ...] = ()
    video: tuple[str, ...] = ()
    audio: tuple[str, ...] = ()

    def of(self, role: str) -> tuple[str, ...]:
        usual = _USUAL_NAMES.get(role, (role,))
        named = getattr(self, role)
        return tuple(map(plain_name, [named] if isinstance(named, str) else named or usual))

    @property
    def content(self) -> set[str]:
        """A row needs one of these. `body` is that of OpenAI's batch format."""
        named_clips = map(plain_name, (*self.video, *self.audio))
        return {*self.of("prompt"), *self.of("image"), *self.of("messages"), "body", *named_clips}

    @property
    def clips(self) -> set[str]:
        return {*self.of("video"), *self.of("audio")}

    def unread_clips(self, names: Collection[str]) -> set[str]:
        """Beside an image, a clip's column often just says where that is from."""
        has_images = any(name in names for name in self.of("image"))
        return (self.clips & {*names}) - {*map(plain_name, self.named)} if has_images else set()

    @property
    def named(self) -> list[str]:
        files = *self.image, *self.video, *self.audio
        return [*filter(None, (self.id, self.prompt, *files, self.messages, *self.keep))]

    @property
    def read(self) -> set[str]:
        return self.content | self.clips | {*self.of("id"), *map(plain_name, self.keep)}


@dataclass(frozen=True)
class Settings:
    """A job's input, output and options, as given to `raypool batch`, `index` or `embed`."""

    kind: Literal["answers", "vectors", "embeddings"]
    input: str
    output: str
    columns: Columns = field(default_factory=Columns)
    prompt: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    rows_per_file: int | None = None
    concurrency: int | None = None
    max_error_rate: float | None = None
    retry_errors: bool = False
    header_line: int | None = None
    output_format: Literal["parquet", "openai"] = "parquet"
    dpi: int = DPI
    all_kinds: bool = False
    """Whether a folder's documents and clips are read beside its images."""
    prune: bool = False
    retry_cut: bool = False
    instruction: str | None = None
    """For vectors: the system message that tells the model what they are for."""
    keeps_cache: bool = True
    """Whether the pool may cache the embeddings of the job's media."""

    @property
    def input_path(self) -> str:
        return portable(Location.of(self.input))

    @property
    def folder(self) -> Location:
        """Of the Parquet files. OpenAI's one file is made from those at the end."""
        output = Location.of(self.output)
        return output.parent / f"{output.name}.parts" if self.output_format == "openai" else output

    def too_many_errors(self, errors: int, rows: int, is_final: bool) -> bool:
        """A rate that the user set holds for a whole job of any size."""
        rate = ERROR_RATE if self.max_error_rate is None else self.max_error_rate
        is_telling = rows >= ERROR_SAMPLE or (is_final and self.max_error_rate is not None)
        return is_telling and errors > rate * rows
