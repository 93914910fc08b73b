"""Decides which items an engine encodes with its own tower, and where their embeddings leave.

The embeddings leave through the outbox, which is shared memory. This module only keeps the books.
"""

from collections.abc import Iterable, Mapping
from itertools import count

from raypool.lru import LruCache
from raypool.protocol.engine import Claim
from raypool.protocol.media import Key

_REMEMBERED_CLAIMS = 10_000


class Outbox:
    """The claims of an engine's requests, and the allocator of its outbox.

    A request with a claim on an item has brought its pixels. A claim ends when the tower begins the
    item, or when the item moves to an encoder. From then on the embeddings come from the pool.
    """

    def __init__(self, nbytes: int) -> None:
        self._nbytes, self._tickets = nbytes, count()
        self._claims: dict[Key, dict[str, Claim]] = {}
        """For each item, the claim of each request that may encode it."""
        self._ended = LruCache[bool](_REMEMBERED_CLAIMS)
        """Claims that have ended, as their requests may still be on the way."""
        self._promised: dict[Key, range] = {}
        self._taken: dict[int, range] = {}

    def add(self, request_id: str, claims: Mapping[Key, Claim]) -> None:
        for key, claim in claims.items():
            if claim not in self._ended:
                self._claims.setdefault(key, {})[request_id] = claim

    def remove(self, request_id: str, keys: Iterable[Key]) -> None:
        for key in keys:
            if self._claims.get(key, {}).pop(request_id, None) and not self._claims[key]:
                del self._claims[key]

    def end_claims(self, key: Key, *expected: Claim) -> None:
        """End every request's claim on the item, and also these claims, should they arrive."""
        for claim in (*self._claims.pop(key, {}).values(), *expected):
            self._ended.put(claim, True, 1)

    def is_claimed(self, key: Key) -> bool:
        return key in self._claims

    def has_claim(self, request_id: str, key: Key) -> bool:
        return request_id in self._claims.get(key, ())

    def promise(self, key: Key, nbytes: int) -> bool:
        """Set room aside for the item until this step is planned. Returns whether there was any."""
        if key not in self._promised:
            start = 0
            for place in sorted([*self._promised.values(), *self._taken.values()], key=_start):
                if place.start - start >= nbytes:
                    break
                start = place.stop
            if start + nbytes <= self._nbytes:
                self._promised[key] = range(start, start + nbytes)
        return key in self._promised

    def begin(self, key: Key) -> tuple[int, range]:
        """Record that this step encodes the item. Returns its ticket and place in the outbox."""
        self.end_claims(key)
        self._taken[ticket := next(self._tickets)] = place = self._promised.pop(key)
        return ticket, place

    def end_step(self) -> None:
        self._promised.clear()

    def free(self, ticket: int) -> None:
        del self._taken[ticket]


def _start(place: range) -> int:
    return place.start
