"""What the pool remembers, by key. The objects themselves are in Ray's object store."""

from collections.abc import Mapping

from raypool.config import CacheConfig
from raypool.core.cache import RowsCache
from raypool.core.ledger import Ledger
from raypool.core.names import NamedFiles
from raypool.types import Key, Layout, Prepared

_RENDERED_BYTES = 64 << 20


class Store:
    def __init__(self, config: CacheConfig) -> None:
        self.rows = RowsCache(config.max_size)
        self.pixels = Ledger[Prepared](config.max_pixels_size)
        self.named = NamedFiles(config.max_files_size)
        self.rendered = Ledger[tuple[Key, Layout]](_RENDERED_BYTES)
        """By the hash of tensors that the pool has rendered: the image that they came from."""

    def forget(self, lost: Mapping[Key, str]) -> None:
        """Drop the entries that still hold the objects with these ids."""
        for key, object_id in lost.items():
            if (encoded := self.rows.ledger.peek(key)) and encoded.rows[0].hex() == object_id:
                self.rows.ledger.discard(key)
            if (prepared := self.pixels.peek(key)) and prepared.pixels.hex() == object_id:
                self.pixels.discard(key)

    def clear(self) -> None:
        """Drop every object."""
        self.rows.ledger.clear()
        self.pixels.clear()
        self.named.clear()

    def status(self) -> dict[str, int]:
        return {
            "entries": len(self.rows.ledger),
            "bytes": self.rows.ledger.bytes,
            "max_bytes": self.rows.ledger.max_bytes,
            "evictions": self.rows.ledger.evictions,
            "pixels_bytes": self.pixels.bytes,
            "files_bytes": self.named.files.bytes,
        }
