"""An LRU cache that is bounded in bytes."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class LruCache(Generic[Entry]):
    """A map that evicts its least recently used entries to stay within `max_bytes`.

    Entries cannot be pinned, and need not be: an evicted object stays alive while anyone holds its
    ref.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self.evictions = 0
        self._entries: OrderedDict[str, tuple[Entry, int]] = OrderedDict()
        self._parts: set[str] = set()

    def __len__(self) -> int:
        return len(self._entries) - len(self._parts)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def values(self) -> Iterator[Entry]:
        return (entry for entry, _ in self._entries.values())

    def peek(self, key: str) -> Entry | None:
        return self._entries[key][0] if key in self._entries else None

    def use(self, key: str) -> Entry | None:
        """Return the entry, and make it the most recently used."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: str, entry: Entry, nbytes: int, is_part: bool = False) -> None:
        """Add the entry, and evict the least recently used entries to make room for it.

        An entry larger than the cache is not added, and evicts nothing. With `is_part`, as for a
        tile, the entry takes up its bytes, but counts in neither `len` nor `evictions`.
        """
        self.discard(key)
        if nbytes > self.max_bytes:
            return
        while self.bytes + nbytes > self.max_bytes:
            self.evictions += (oldest := next(iter(self._entries))) not in self._parts
            self.discard(oldest)
        if is_part:
            self._parts.add(key)
        self._entries[key] = entry, nbytes
        self.bytes += nbytes

    def discard(self, key: str) -> None:
        if key in self._entries:
            self.bytes -= self._entries.pop(key)[1]
            self._parts.discard(key)

    def clear(self) -> None:
        self._entries.clear()
        self._parts.clear()
        self.bytes = 0
