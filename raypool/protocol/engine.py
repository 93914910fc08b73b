"""What an engine is told when it starts, and what it exchanges with front ends."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from raypool.protocol.media import Key

EngineCache: TypeAlias = Literal["prefix", "mm", "encoder"]
Runs: TypeAlias = Sequence[tuple[int, int]]
"""Stretches of an engine's region, each an offset and a length in bytes."""


@dataclass(frozen=True)
class EmbeddingRequest:
    """An engine's call for an image's rows."""

    ticket: int
    key: Key


@dataclass(frozen=True)
class EmbeddingWait:
    """An engine's word that a request has been without its next image's rows for this long."""

    seconds: float


@dataclass(frozen=True)
class Generation:
    """One call of vLLM's `generate`."""

    request_id: str
    prompt: Any
    params: Any
    options: dict[str, Any]
    engine: int | None = None
    """The replica that the client asked for."""

    @property
    def keys(self) -> list[Key]:
        return [key for keys in self.prompt.get("mm_hashes", {}).values() for key in keys]

    @property
    def adapter(self) -> str | None:
        return getattr(self.options.get("lora_request"), "lora_name", None)

    @property
    def prefix(self) -> tuple[list[int], dict[int, Key], str | None]:
        """What an engine's prefix cache goes by: tokens, the keys by offset, and a salt."""
        images = {
            span.offset: key
            for modality, keys in self.prompt.get("mm_hashes", {}).items()
            for span, key in zip(self.prompt["mm_placeholders"][modality], keys, strict=True)
        }
        salt = self.prompt.get("cache_salt")
        salt = repr((self.adapter, salt)) if self.adapter else salt
        return self.prompt["prompt_token_ids"], images, salt


@dataclass(frozen=True)
class EngineInfo:
    """What an engine reports once it has started."""

    max_model_len: int
    encoder_budget: int
    """The most rows that one item may have."""
    max_images: int
    max_num_seqs: int
    weight_bytes: int
    region_bytes: int
    largest_image: int
    """The most rows that the model makes of one image, or of one clip if it takes no images."""
    world_size: int = 1


@dataclass(frozen=True)
class GpuShares:
    """How an encoder leaves a GPU, in fractions of that GPU's memory."""

    free: float = 1
    encoders: float = 0
    """What the pool's encoders hold. The rest of what is not free belongs to other programs."""

    @classmethod
    def tightest(cls, reports: Iterable[tuple[int, "GpuShares"]]) -> "GpuShares":
        """The worst of an engine's GPUs, from each encoder's report and the index of its GPU."""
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
    """A node's /dev/shm, which holds its engines' regions and Ray's object store."""

    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Neighbours:
    """What an engine must know in order not to collide with the pool's other actors."""

    index: int = 0
    """The engine's own. Its ports are offset by this."""
    random_stream: int = 0
    """Which sequence of random numbers it samples from. No other engine of the pool ever has it."""
    engines_on_node: int = 1
    """Counting itself."""
    store_bytes: int = 0
    """The size of Ray's object store on its node."""
    gpu: GpuShares = GpuShares()
