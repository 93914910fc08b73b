"""What the pool remembers, by key. The objects themselves are in Ray's object store."""

from collections.abc import Mapping

from raypool.lru import LruCache
from raypool.protocol.media import (
    LAYOUTS_BYTES,
    Encoded,
    Key,
    Layout,
    Prepared,
    TowerVersion,
    entry_bytes,
)
from raypool.protocol.status import CacheStatus
from raypool.router.policy.budgets import Budgets
from raypool.router.policy.clients import NamedFiles, Senders

_RENDERED_BYTES = 64 << 20

_BYTES_PER_TILE = 128


class RowsCache:
    """The LRU cache of embeddings, for whole items and for tiles.

    A tiled item's entry holds its tiles' refs, but only the tiles' entries count those bytes. The
    item's entry is always used just before its tiles. So it is evicted first, and never keeps an
    evicted tile alive.
    """

    def __init__(self, max_bytes: int) -> None:
        self.lru = LruCache[Encoded](max_bytes)

    def use(self, key: Key) -> Encoded | None:
        if entry := self.lru.use(key):
            for tile in entry.tiles:
                self.lru.use(tile)
        return entry

    def put(self, piece: Encoded, nbytes: int, is_tile: bool = False) -> None:
        self.lru.put(piece.key, piece, entry_bytes(piece.layout, nbytes), is_part=is_tile)

    def put_tiled(self, image: Encoded) -> None:
        """Cache a tiled item's entry, but only if all of its tiles are still cached."""
        for tile in image.tiles:
            self.lru.use(tile)
        self.put(image, _BYTES_PER_TILE * len(image.tiles))
        cached = (self.lru.use(tile) for tile in image.tiles)
        if not all(
            tile and tile.rows == (ref,) for tile, ref in zip(cached, image.rows, strict=True)
        ):
            self.lru.discard(image.key)


class Store:
    """The router's caches: embeddings, layouts, pixels, and what clients have sent."""

    def __init__(self, budgets: Budgets) -> None:
        self.rows = RowsCache(budgets.rows)
        self.tower: TowerVersion = ""
        """The version of the tower that made all the cached embeddings."""
        self.layouts = LruCache[Layout](LAYOUTS_BYTES)
        """The layouts of items that have been encoded. They never change, so a reset keeps them."""
        self.pixels = LruCache[Prepared](budgets.pixels)
        self.named = NamedFiles(budgets.files)
        self.senders = Senders()
        self.rendered = LruCache[tuple[Key, Layout]](_RENDERED_BYTES)
        """The item behind each set of tensors that the pool has rendered, by the tensors' hash."""

    def note_encoded(self, key: Key, layout: Layout) -> None:
        self.layouts.put(key, layout, entry_bytes(layout))

    def is_evicted(self, key: Key) -> bool:
        """Whether the item has been encoded before, and its embeddings are gone."""
        return key in self.layouts and key not in self.rows.lru

    def forget(self, lost: Mapping[Key, str]) -> None:
        """Drop the entries that still hold the objects with these ids."""
        for key, object_id in lost.items():
            if (encoded := self.rows.lru.peek(key)) and encoded.rows[0].hex() == object_id:
                self.rows.lru.discard(key)
            if (prepared := self.pixels.peek(key)) and prepared.pixels.hex() == object_id:
                self.pixels.discard(key)

    def set_tower(self, tower: TowerVersion) -> None:
        self.tower = tower
        self.rows.lru.clear()

    def clear(self) -> None:
        """Drop the cached embeddings, pixels and files."""
        self.rows.lru.clear()
        self.pixels.clear()
        self.named.clear()

    def status(self, reuse: Mapping[str, int]) -> CacheStatus:
        return {
            "hits": reuse["cached"],
            "covered": 0,  # only front ends see these
            "rows_saved": reuse["rows_saved"],
            "misses": reuse["encoded"],
            "joined": reuse["joined"],
            "entries": len(self.rows.lru),
            "bytes": self.rows.lru.bytes,
            "max_bytes": self.rows.lru.max_bytes,
            "evictions": self.rows.lru.evictions,
            "pixels_bytes": self.pixels.bytes,
            "files_bytes": self.named.files.bytes,
        }
