"""What an engine is told when it starts, and what it exchanges with front ends."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from raypool.protocol.media import Key

EngineCache: TypeAlias = Literal["prefix", "mm", "encoder"]
Runs: TypeAlias = Sequence[tuple[int, int]]
"""Byte ranges of an engine's staging region, each as an offset and a length."""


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
class Generation:
    """One call of vLLM's `generate`."""

    request_id: str
    prompt: Any
    params: Any
    options: dict[str, Any]
    engine: int | None = None
    """The index of the engine that the client asked for, if any."""

    @property
    def keys(self) -> list[Key]:
        return [key for keys in self.prompt.get("mm_hashes", {}).values() for key in keys]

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
