"""What the calls of a `Pool` return, apart from `chat`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from raypool.protocol.media import Key, Reuse

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Source: TypeAlias = Literal["hit", "joined", "miss"]
SOURCES: dict[Reuse, Source] = {
    "covered": "hit",
    "cached": "hit",
    "joined": "joined",
    "encoded": "miss",
}
"""The word by which a result reports each kind of reuse."""


@dataclass
class Trace:
    """How long each stage of a request took, and which of its items were reused."""

    seconds: dict[str, float] = field(default_factory=dict)
    """The time in each stage: read, prepare, render, encode (the wait for embeddings), generate."""
    sources: list[Source] = field(default_factory=list)
    """Where the embeddings of each distinct item came from."""


@dataclass(frozen=True)
class Placeholder:
    """An item's span of placeholder tokens in a prompt."""

    offset: int
    length: int
    mask: list[bool]
    """Which tokens take an embedding. The others, such as tile separators, are text."""


@dataclass(frozen=True)
class Rendered:
    """A prompt as the model takes it: token ids, each item's span, and the processor's tensors."""

    prompt_ids: list[int]
    placeholders: list[Placeholder]
    keys: list[Key]
    tensors: dict[str, Any]
    """The processor's outputs, joined over all items. A value is a list if their shapes differ."""

    @property
    def pixel_values(self) -> "Tensor | list[Tensor] | None":
        return self.tensors.get("pixel_values")

    @property
    def image_grid_thw(self) -> "Tensor | None":
        return self.tensors.get("image_grid_thw")


@dataclass(frozen=True)
class Sample:
    """One answer that was generated for a prompt."""

    token_ids: list[int]
    logprobs: list[float] | None
    """The logprob of each sampled token."""
    top_logprobs: list[dict[int, float]] | None
    """For each step, the logprobs of the sampled token and of the `logprobs` likeliest, by token
    id."""
    finish_reason: str


@dataclass(frozen=True)
class Generated:
    """The result of `Pool.generate`: a prompt's token ids and its answers."""

    samples: list[Sample]
    prompt_ids: list[int]
    prompt_logprobs: list[float | None] | None
    """The logprob of each prompt token. The first token has none."""
    top_prompt_logprobs: list[dict[int, float] | None] | None
    trace: Trace


@dataclass(frozen=True)
class ImageLayout:
    """How an item's marker expands into tokens in a prompt."""

    cost: int
    """The number of embedding tokens."""
    tokens: list[int]
    """The token ids of the item's span."""
    mask: list[bool]
    grid: list[int] | None
    """`image_grid_thw` or `video_grid_thw`, on a model that has one."""
    metadata: str
    """Whatever else the language model needs to know about the item. Only raypool reads this."""


@dataclass(frozen=True)
class EncodedImage:
    """The result of `Pool.encode` for one item: its key, layout and, if asked for, embeddings."""

    key: Key
    layout: ImageLayout
    source: Source
    rows: Any = None
    """A tensor from a `Pool`, or an array of float32 from a `Client`."""
    tower: str | None = None
    """The checksum of the tower that made the embeddings, if a trainer has changed the tower."""


@dataclass(frozen=True)
class Pooled:
    """A pooling model's output for one input."""

    data: "NDArray[np.float32]"
    """One vector, a vector for each token, or a value for each label, by the model's task."""
    prompt_tokens: int
    trace: Trace


@dataclass(frozen=True)
class Scores:
    """The result of `Pool.score`: how well each document fits its query."""

    scores: list[float]
    """In the order of the documents."""
    prompt_tokens: int
    trace: Trace


@dataclass(frozen=True)
class Ranking:
    """The result of `Pool.rerank`: the documents, with the best first."""

    indices: list[int]
    """Each document's position in the request."""
    scores: list[float]
    prompt_tokens: int
    trace: Trace
