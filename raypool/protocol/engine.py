"""What an engine is told when it starts, and what it exchanges with front ends."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from raypool.protocol.media import Key, Layout

EngineCache: TypeAlias = Literal["prefix", "mm", "encoder"]
Runs: TypeAlias = Sequence[tuple[int, int]]
"""Byte ranges of an engine's staging region, each as an offset and a length."""
Claim: TypeAlias = str
"""Names the router's decision that an engine may encode an item with its own tower."""

SHORT_TOKENS = 512
"""A request is short if it has at most this many tokens to prefill."""


@dataclass(frozen=True)
class PixelRequest:
    """An engine's request for the pixels of all the items that a submission has claims on."""

    ticket: int


@dataclass(frozen=True)
class AdaptedPixelRequest:
    """An engine's request for one item's pixels, as the request's adapter changes the tower."""

    ticket: int
    key: Key


@dataclass(frozen=True)
class EmbeddingRequest:
    """An engine's request for one item's embeddings."""

    ticket: int
    key: Key


@dataclass(frozen=True)
class EmbeddingWait:
    """An engine's report of how long a request has waited for its next item's embeddings."""

    seconds: float


@dataclass(frozen=True)
class SpoiledItem:
    """An engine's report that its own tower gave an item misshapen or non-finite embeddings."""

    key: Key


@dataclass(frozen=True)
class Generation:
    """One call of vLLM's `generate`, or of its `encode`, which gives a pooling model's output."""

    request_id: str
    prompt: Any
    params: Any
    options: dict[str, Any]
    engine: int | None = None
    """The index of the engine that the client asked for, if any."""
    is_pooling: bool = False

    @property
    def keys(self) -> list[Key]:
        return [key for keys in self.prompt.get("mm_hashes", {}).values() for key in keys]

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The offset and the length of each item's span, in order."""
        groups = self.prompt.get("mm_placeholders", {}).values()
        return sorted((span.offset, span.length) for group in groups for span in group)

    @property
    def adapter(self) -> str | None:
        return getattr(self.options.get("lora_request"), "lora_name", None)

    @property
    def is_delta(self) -> bool:
        """Whether each output holds only the tokens since the previous output."""
        kind = self.params.output_kind
        return kind is type(kind).DELTA

    @property
    def prefix(self) -> tuple[list[int], dict[int, Key], str | None]:
        """What vLLM's prefix cache is keyed by: the tokens, the items' keys by offset, a salt."""
        images = {
            span.offset: key
            for modality, keys in self.prompt.get("mm_hashes", {}).items()
            for span, key in zip(self.prompt["mm_placeholders"][modality], keys, strict=True)
        }
        salt = self.prompt.get("cache_salt")
        salt = repr((self.adapter, salt)) if self.adapter else salt
        return self.prompt["prompt_token_ids"], images, salt


@dataclass(frozen=True)
class Submission:
    """What a front end sends to an engine to start a generation."""

    generation: Generation
    width: int
    """The length of one embedding vector, as the encoders measured it."""
    new: list[Key]
    """The keys of the items that are still being encoded."""
    age_s: float
    """The time since the request reached its front end."""
    claims: Mapping[Key, Claim] = field(default_factory=dict)
    """The items that the engine is to encode itself."""


@dataclass(frozen=True)
class Offer:
    """A request's engine, which could encode the request's new items itself."""

    engine: int
    tower_ranks: int
    """How many GPUs share the work of the engine's tower."""
    counted_tokens: int = 0
    """How many tokens of the engine's backlog are the request's own."""


@dataclass(frozen=True)
class EngineLoad:
    """How busy an engine is."""

    prefill_tokens: int
    """The tokens of long prompts that are left to prefill."""
    token_s: float
    """The average time for one such token, or 0 until that is measured."""
    interactive_for_s: float
    """For how much longer a long step would hold up a stream or a short request."""


@dataclass(frozen=True)
class BegunItem:
    """An item that an engine's own tower has begun, with the ticket for its embeddings."""

    ticket: int
    key: Key
    layout: Layout


@dataclass(frozen=True)
class EngineNews:
    """What an engine tells the router."""

    load: EngineLoad
    begun: list[BegunItem]


@dataclass(frozen=True)
class EngineInfo:
    """What an engine reports once it has started."""

    max_model_len: int
    encoder_budget: int
    """The most embedding tokens that one item may have."""
    max_images: int
    max_num_seqs: int
    weight_bytes: int
    region_bytes: int
    largest_image: int
    """The most embedding tokens that the model makes of one image, or of one clip if it takes no
    images."""
    world_size: int = 1
    outbox_bytes: int = 0
    shared_bytes: int = 0
    """The size of /dev/shm on the engine's node."""
    tower_ranks: int = 0
    """How many GPUs share the work of the engine's own tower. 0 if the engine does not encode."""
    tasks: tuple[str, ...] = ("generate",)
    """What the model can do, in vLLM's words: `generate`, or pooling tasks such as `embed`."""
    task: str | None = "generate"
    """The one of those that the pool serves."""


@dataclass(frozen=True)
class GpuShares:
    """How much of a GPU's memory is free and how much encoders hold, as fractions of the whole."""

    free: float = 1
    encoders: float = 0
    """The share that the pool's encoders hold. Any other used memory belongs to other programs."""

    @classmethod
    def tightest(cls, reports: Iterable[tuple[int, "GpuShares"]]) -> "GpuShares":
        """The least free and most held shares among an engine's GPUs.

        Each report is one encoder's, and comes with the index of that encoder's GPU.
        """
        by_gpu = defaultdict[int, list[GpuShares]](list)
        for gpu, report in reports:
            by_gpu[gpu].append(report)
        free, encoders = 1.0, 0.0
        for own in by_gpu.values():
            least_free = min(report.free for report in own)
            free = min(free, least_free)
            encoders = max(encoders, min(sum(report.encoders for report in own), 1 - least_free))
        return cls(free, encoders)


@dataclass(frozen=True)
class SharedMemory:
    """The size of a node's /dev/shm, which holds the staging regions and Ray's object store."""

    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Neighbours:
    """What an engine must know in order not to collide with the pool's other actors."""

    index: int = 0
    """The engine's index, by which its ports are offset."""
    random_stream: int = 0
    """Which random sequence the engine samples from. No other engine of the pool ever gets the
    same."""
    engines_on_node: int = 1
    """The number of engines on the node, including this one."""
    store_bytes: int = 0
    """The size of Ray's object store on the engine's node."""
    gpu: GpuShares = GpuShares()
