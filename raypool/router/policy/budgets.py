"""How much memory each holder of images may take, where the config leaves that open."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import ByteSize

from raypool.config import Config
from raypool.errors import ConfigError
from raypool.protocol.neighbours import Neighbours, SharedMemory
from raypool.types import EngineInfo

_REGION_IMAGES, _MIN_REGION_BYTES, _REGION_SHARE = 4, 128 << 20, 0.25


@dataclass(frozen=True)
class Budgets:
    """In bytes of Ray's object store."""

    rows: int
    pixels: int
    files: int
    queued: int
    ahead: int
    row_bytes: int
    """The size of one row."""

    @classmethod
    def choose(cls, config: Config, store_bytes: float, row_bytes: int) -> "Budgets":
        """The shares leave a fifth of the store for rows on their way into engines."""

        def share(given: int | None, part: float) -> int:
            return int(part * store_bytes if given is None else given)

        return cls(
            rows=share(config.cache.max_size, 0.4),
            pixels=share(config.cache.max_pixels_size, 0.05),
            files=share(config.cache.max_files_size, 0.05),
            queued=share(config.router.max_queued_size, 0.1),
            ahead=share(config.router.max_ahead_size, 0.1),
            row_bytes=row_bytes,
        )

    def describe(self, store_bytes: float, engine: EngineInfo | None) -> Iterator[str]:
        """For start-up."""
        if engine is not None:
            largest = engine.largest_image * self.row_bytes
            cache, region = (
                f"{nbytes // largest:,} ({_readable(nbytes)})"
                for nbytes in (self.rows, engine.region_bytes)
            )
            yield (
                f"The largest image has {_readable(largest)} of rows. The cache holds {cache}, "
                f"and each engine's region {region}"
            )
        # The queue counts twice, as an admitted request may pass its bound.
        total = self.rows + self.pixels + self.files + 2 * self.queued + self.ahead
        if total > store_bytes:
            yield (
                f"The caches and queues may take {_readable(total)}, and Ray's object store has "
                f"{_readable(store_bytes)}, so it may spill to disk"
            )


def _readable(nbytes: float) -> str:
    return ByteSize(nbytes).human_readable()


def region_bytes(
    given: int | None, least: int, longest: int, shared: SharedMemory, neighbours: Neighbours
) -> int:
    """The size of an engine's region. `least` is the most that one step needs for one prompt.

    `longest` is the largest clip's size. By default it fits too, with an image beside it.
    """
    if given is not None and given < least:
        raise ConfigError(
            f"engine.region_size is {given:,} bytes, but one image, or without chunked prefill one "
            f"prompt's images, can have {least:,} bytes of rows. Raise it, or leave it out"
        )
    ample = max(_REGION_IMAGES * least, longest + least, _MIN_REGION_BYTES)
    engines, store = neighbours.engines_on_node, neighbours.store_bytes
    shared_bytes = shared.total_bytes
    affordable = _REGION_SHARE * min(shared_bytes / engines, shared.free_bytes)
    nbytes = int(given or max(least, min(ample, affordable)))
    # A store too large for /dev/shm lies on disk. Ray may size one to nearly all of /dev/shm, but
    # it takes pages only as it fills, and the pool's caches leave out what the regions take.
    room = shared_bytes if store > shared_bytes else max(shared_bytes - store, shared_bytes // 2)
    if engines * nbytes > room:
        raise ConfigError(
            f"the regions of the {engines} engine(s) on this node need {_readable(nbytes)} each, "
            f"but /dev/shm has {_readable(shared_bytes)}, of which Ray's object store leaves them "
            f"{_readable(room)}. Enlarge it with Docker's --shm-size, or on Kubernetes with an "
            f"emptyDir of medium Memory{', or lower engine.region_size' if given else ''}"
        )
    return nbytes
