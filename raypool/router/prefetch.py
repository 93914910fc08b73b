"""New images, which are encoded ahead of their engines and kept until those ask for them.

Rows are far larger than pixels, and an engine may have a long queue. So only a budget of rows is
made ahead. The other images wait as pixels, in order, unless an engine asks for one first.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from raypool.errors import RaypoolError
from raypool.protocol.media import Encoded, Key, Prepared

Encoding: TypeAlias = asyncio.Task[Encoded | RaypoolError]


@dataclass
class Hold:
    image: Prepared
    turn: int
    users: int = 0
    rows: Encoding | None = None
    """From when it is queued for an encoder until it is over."""
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class Prefetcher:
    def __init__(self, max_cost: int, queue: Callable[[Prepared, int], Encoding]) -> None:
        """`queue` hands an image to the encoders, in a turn."""
        self._max_cost, self._queue = max_cost, queue
        self.holds: dict[Key, Hold] = {}
        self._waiting: dict[Key, Hold] = {}
        self.cost = 0
        """Of the rows that are made or being made."""
        self.waiting_cost = self.waiting_bytes = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def holding(self, image: Prepared, turn: int) -> Iterator[Hold]:
        """Its rows are kept until an engine takes them, or all who hold them have left."""
        if (hold := self.holds.get(image.key)) is None:
            hold = self.holds[image.key] = self._waiting[image.key] = Hold(image, turn)
            self.waiting_cost += image.layout.cost
            self.waiting_bytes += image.nbytes
            self._advance()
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
        """The rows of a held image. An engine waits for it, so the budget does not count."""
        with self.holding(self.holds[key].image, self.holds[key].turn) as hold:
            rows = await asyncio.shield(hold.rows or self._start(hold))
            self._end(hold)
            return rows

    def _advance(self) -> None:
        while hold := next(iter(self._waiting.values()), None):
            if self.cost and self.cost + hold.image.layout.cost > self._max_cost:
                return
            self._start(hold)

    def _start(self, hold: Hold) -> Encoding:
        self._stop_waiting(hold)
        self.cost += hold.image.layout.cost
        hold.rows = self._queue(hold.image, hold.turn)
        return hold.rows

    def _stop_waiting(self, hold: Hold) -> None:
        del self._waiting[hold.image.key]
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
        # Not at once, or the images of a request that is leaving would start one after another.
        asyncio.get_running_loop().call_soon(self._advance)
