"""What an engine shares its node and its GPUs with."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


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
