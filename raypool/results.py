"""What `Pool.render`, `Pool.generate` and `Pool.encode` return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from raypool.protocol.media import Key, Reuse

if TYPE_CHECKING:
    from torch import Tensor

Source: TypeAlias = Literal["hit", "joined", "miss"]
SOURCES: dict[Reuse, Source] = {
    "covered": "hit",
    "cached": "hit",
    "joined": "joined",
    "encoded": "miss",
}
"""The words in which results report an item's reuse."""


@dataclass
class Trace:
    """What one request cost."""

    seconds: dict[str, float] = field(default_factory=dict)
    """By stage: read, prepare, render, encode (the wait for rows), generate."""
    sources: list[Source] = field(default_factory=list)
    """Where the rows of each distinct image came from."""


@dataclass(frozen=True)
class Placeholder:
    """An image's span in a prompt."""

    offset: int
    length: int
    mask: list[bool]
    """Which of its tokens take a row. The others, such as tile separators, are text."""


@dataclass(frozen=True)
class Rendered:
    prompt_ids: list[int]
    placeholders: list[Placeholder]
    keys: list[Key]
    tensors: dict[str, Any]
    """The processor's outputs for all images, joined. A list where their shapes differ."""

    @property
    def pixel_values(self) -> "Tensor | list[Tensor] | None":
        return self.tensors.get("pixel_values")

    @property
    def image_grid_thw(self) -> "Tensor | None":
        return self.tensors.get("image_grid_thw")


@dataclass(frozen=True)
class Sample:
    token_ids: list[int]
    logprobs: list[float] | None
    """Of each token."""
    top_logprobs: list[dict[int, float]] | None
    """At each step, by token id: the sampled token and the `logprobs` likeliest."""
    finish_reason: str


@dataclass(frozen=True)
class Generated:
    samples: list[Sample]
    prompt_ids: list[int]
    prompt_logprobs: list[float | None] | None
    """Of each prompt token. The first has none."""
    top_prompt_logprobs: list[dict[int, float] | None] | None
    trace: Trace


@dataclass(frozen=True)
class ImageLayout:
    cost: int
    """The number of rows."""
    tokens: list[int]
    """The image's span."""
    mask: list[bool]
    grid: list[int] | None
    """`image_grid_thw` or `video_grid_thw`, on a model that has one."""
    metadata: str
    """What else the language model needs of the image. Only raypool reads it."""


@dataclass(frozen=True)
class EncodedImage:
    key: Key
    layout: ImageLayout
    source: Source
    rows: "Tensor | None" = None
    tower: str | None = None
    """The checksum of the tower that made the rows, if a trainer has changed it."""
