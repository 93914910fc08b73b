"""How much memory each cache and queue may take, with defaults for sizes that are `auto`."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import ByteSize

from raypool.config import Config
from raypool.protocol.engine import EngineInfo

_LARGE_IMAGE_BYTES = 16 << 20
_MOST_MAPPED_BYTES = 16 << 30
"""Each process takes a 500th of the mapped size for its page tables."""


@dataclass(frozen=True)
class Budgets:
    """The size limit of each cache and queue, in bytes of Ray's object store."""

    rows: int
    pixels: int
    files: int
    queued: int
    ahead: int
    row_bytes: int
    """The size of one embedding token's vector."""

    @classmethod
    def choose(cls, config: Config, store_bytes: float, row_bytes: int) -> "Budgets":
        """Fill in the defaults, which leave a fifth of the store for embeddings in transit."""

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

    def mapped_bytes(self, engine: EngineInfo | None) -> int:
        """How much of the store to fault in at start-up: what the caches will come to fill.

        Small embeddings touch few pages, so a pool of such a model takes memory only as it goes.
        """
        if engine is None or engine.largest_image * self.row_bytes < _LARGE_IMAGE_BYTES:
            return 0
        return min(_MOST_MAPPED_BYTES, self.rows + self.pixels + self.ahead)

    def describe(self, store_bytes: float, engine: EngineInfo | None) -> Iterator[str]:
        """The lines about these budgets that the pool prints at start-up."""
        if engine is not None:
            largest = engine.largest_image * self.row_bytes
            yield (
                f"The cache has room for {self.rows // largest:,} images of the largest size "
                f"({_readable(largest)} each, {_readable(self.rows)} in all). Each engine's "
                f"staging region has room for {engine.region_bytes // largest:,}"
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
