"""Encodes new items before an engine asks for them, and keeps the embeddings until it does.

Embeddings are far larger than pixels, and an engine may have a long queue. So only a budget of
embeddings is made in advance. The other items wait as pixels, in order, unless an engine asks for
one first.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from raypool.errors import RaypoolError
from raypool.protocol.media import Encoded, Key, Prepared
from raypool.router.encodings import Encoding
from raypool.router.policy.packing import Turn


@dataclass
class Hold:
    """An item that the prefetcher keeps for one or more requests."""

    image: Prepared
    turn: Turn
    users: int = 0
    rows: Encoding | None = None
    """The task that makes the embeddings. It is set from the item's queueing until the hold
    ends."""
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class Prefetcher:
    """Starts encoding held items in order, up to `max_cost` embedding tokens at a time."""

    def __init__(self, max_cost: int, queue: Callable[[Prepared, Turn], Encoding]) -> None:
        """`queue` hands an item to the encoders. Its second argument is the place in the queue."""
        self._max_cost, self._queue = max_cost, queue
        self.holds: dict[Key, Hold] = {}
        self._waiting: dict[float, dict[Key, Hold]] = {}
        """The holds that have not been queued, by priority and then in order of arrival."""
        self.cost = 0
        """The embedding tokens of the held items that are encoded or being encoded."""
        self.waiting_cost = self.waiting_bytes = 0

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def would_pass(self, priority: int) -> bool:
        return any(priority < theirs for theirs in self._waiting)

    def would_wait(self, priority: int) -> bool:
        return any(priority >= theirs for theirs in self._waiting)

    @contextmanager
    def holding(self, image: Prepared, turn: Turn) -> Iterator[Hold]:
        """Keep an item's embeddings until an engine takes them, or every holder has left."""
        if (hold := self.holds.get(image.key)) is None:
            hold = self.holds[image.key] = Hold(image, turn)
            self._wait(hold)
        elif hold.rows is None and turn.priority < hold.turn.priority:
            self._stop_waiting(hold)
            hold.turn = turn
            self._wait(hold)
        hold.users += 1
        try:
            yield hold
        finally:
            hold.users -= 1
            if not hold.users:
                if hold.rows is not None:
                    hold.rows.cancel()
                self._end(hold)

    async def take(self, key: Key) -> Encoded | RaypoolError:
        """Return a held item's embeddings. An engine is waiting, so the budget does not apply."""
        with self.holding(self.holds[key].image, self.holds[key].turn) as hold:
            rows = await asyncio.shield(hold.rows or self._start(hold))
            self._end(hold)
            return rows

    def _wait(self, hold: Hold) -> None:
        self._waiting.setdefault(hold.turn.priority, {})[hold.image.key] = hold
        self.waiting_cost += hold.image.layout.cost
        self.waiting_bytes += hold.image.nbytes
        self._advance()

    def _advance(self) -> None:
        while self._waiting:
            hold = next(iter(self._waiting[min(self._waiting)].values()))
            if self.cost and self.cost + hold.image.layout.cost > self._max_cost:
                return
            self._start(hold)

    def _start(self, hold: Hold) -> Encoding:
        self._stop_waiting(hold)
        self.cost += hold.image.layout.cost
        hold.rows = self._queue(hold.image, hold.turn)
        return hold.rows

    def _stop_waiting(self, hold: Hold) -> None:
        del self._waiting[priority := hold.turn.priority][hold.image.key]
        if not self._waiting[priority]:
            del self._waiting[priority]
        self.waiting_cost -= hold.image.layout.cost
        self.waiting_bytes -= hold.image.nbytes

    def _end(self, hold: Hold) -> None:
        if hold.is_over.is_set():
            return
        hold.is_over.set()
        del self.holds[hold.image.key]
        if hold.rows is None:
            self._stop_waiting(hold)
        else:
            self.cost, hold.rows = self.cost - hold.image.layout.cost, None
        # Advance on the next turn of the loop. Otherwise, as a request leaves, each hold that it
        # drops would start its next item.
        asyncio.get_running_loop().call_soon(self._advance)
