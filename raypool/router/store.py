"""What the pool remembers, by key. The objects themselves are in Ray's object store."""

from collections.abc import Mapping

from raypool.lru import LAYOUTS_BYTES, Ledger, entry_bytes
from raypool.router.cache import RowsCache
from raypool.router.policy.budgets import Budgets
from raypool.router.policy.named_files import NamedFiles
from raypool.router.policy.senders import Senders
from raypool.types import Key, Layout, Prepared, TowerVersion

_RENDERED_BYTES = 64 << 20


class Store:
    def __init__(self, budgets: Budgets) -> None:
        self.rows = RowsCache(budgets.rows)
        self.tower: TowerVersion = ""
        """That of all its rows."""
        self.layouts = Ledger[Layout](LAYOUTS_BYTES)
        """Of the images that a tower has had. They never change, so they outlive a reset too."""
        self.pixels = Ledger[Prepared](budgets.pixels)
        self.named = NamedFiles(budgets.files)
        self.senders = Senders()
        self.rendered = Ledger[tuple[Key, Layout]](_RENDERED_BYTES)
        """By the hash of tensors that the pool has rendered: the image that they came from."""

    def note_encoded(self, key: Key, layout: Layout) -> None:
        self.layouts.put(key, layout, entry_bytes(layout))

    def forget(self, lost: Mapping[Key, str]) -> None:
        """Drop the entries that still hold the objects with these ids."""
        for key, object_id in lost.items():
            if (encoded := self.rows.ledger.peek(key)) and encoded.rows[0].hex() == object_id:
                self.rows.ledger.discard(key)
            if (prepared := self.pixels.peek(key)) and prepared.pixels.hex() == object_id:
                self.pixels.discard(key)

    def set_tower(self, tower: TowerVersion) -> None:
        if tower != self.tower:
            self.tower = tower
            self.rows.ledger.clear()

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
