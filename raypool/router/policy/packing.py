"""Which waiting items form the next batch, and which worker gets it."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count, islice, takewhile
from math import inf
from typing import Generic, NamedTuple, TypeVar

from raypool.protocol.encoder import BatchLimits
from raypool.protocol.media import Key

Worker = TypeVar("Worker", bound=Hashable)

BATCHES_PER_WORKER = 2
"""Batches per worker: one runs while Ray moves the input of the next."""
LOOKAHEAD = 256
"""How far into the queue to look for items that fit a batch. This bounds the work per batch."""


class Turn(NamedTuple):
    """A request's place in a queue. The lower priority goes first, as in vLLM."""

    priority: float
    number: int


_SUSPECTS, _HURRIED = Turn(-inf, 0), Turn(-inf, 1)


@dataclass(frozen=True)
class Batch(Generic[Worker]):
    """The items that one worker gets in one call."""

    worker: Worker
    keys: tuple[Key, ...]
    cost: int
    bucket: int | None
    is_suspect: bool = False
    """Whether this is one item with the worker to itself, so that a death has a known cause."""
    is_long: bool = False
    """Whether this is one item that may take minutes. A worker has at most one such batch at a
    time, and other items overtake the long ones that wait."""


class _Waiting(NamedTuple):
    turn: Turn
    arrival: int
    key: Key
    cost: int
    due_s: float
    is_long: bool = False


class Packer(Generic[Worker]):
    """Queues items, packs them into batches, and chooses each batch's worker.

    Within one priority, the order is first come, first served, except that a request of n items
    lets up to n smaller requests pass. So a large request holds up no small one, and a stream of
    small requests cannot hold up a large one for long.
    """

    def __init__(
        self, limits: BatchLimits, workers: Iterable[Worker], max_wait_s: float = 0
    ) -> None:
        self.limits = limits
        self.workers = [*workers]
        """The workers that take new batches. The list may change at any time."""
        self.hosts: Mapping[Worker, int] = {}
        """For each worker that shares an engine's GPU, the index of that engine."""
        self.engine_load = Counter[int]()
        """How many requests each engine has."""
        self.waiting_cost = 0
        self._last_turn, self._turns = Counter[Worker](), count(1)
        self._running: dict[Worker, list[Batch[Worker]]] = {}
        self._max_wait_s = max_wait_s
        self._queue: list[_Waiting] = []
        self._waiting: dict[Key, _Waiting] = {}
        self._requests, self._arrivals = 0, count()

    def __len__(self) -> int:
        return len(self._queue)

    def take_turn(self, images: int, priority: int = 0) -> Turn:
        """A new request's place in the queue."""
        self._requests += 1
        return Turn(priority, self._requests + images)

    def add(
        self, key: Key, cost: int, now_s: float, turn: Turn | None = None, is_long: bool = False
    ) -> None:
        self._insert(turn or self.take_turn(1), key, cost, now_s + self._max_wait_s, is_long)

    def add_suspect(self, key: Key, cost: int) -> None:
        """Queue an item whose worker died. It goes first, in a batch of its own."""
        self._insert(_SUSPECTS, key, cost, 0)

    def _insert(self, turn: Turn, key: Key, cost: int, due_s: float, is_long: bool = False) -> None:
        assert key not in self._waiting, "a key in flight is joined, not queued again"
        self._waiting[key] = entry = _Waiting(turn, next(self._arrivals), key, cost, due_s, is_long)
        insort(self._queue, entry)
        self.waiting_cost += cost

    def withdraw(self, key: Key) -> bool:
        """Take an item out of the queue. Returns False if it has already left in a batch."""
        if (entry := self._waiting.pop(key, None)) is None:
            return False
        del self._queue[bisect_left(self._queue, entry)]
        self.waiting_cost -= entry.cost
        return True

    def hurry(self, key: Key) -> None:
        """Move an item ahead of all but the suspects, unless it has left in a batch."""
        self.promote(key, _HURRIED)

    def promote(self, key: Key, turn: Turn) -> None:
        """Give a waiting item the turn of a more urgent request that needs it too."""
        if (entry := self._waiting.get(key)) and turn.priority < entry.turn.priority:
            self.withdraw(key)
            self._insert(turn, key, entry.cost, entry.due_s, entry.is_long)

    def would_pass(self, priority: int) -> bool:
        """Whether a new item of this priority would go before some waiting item."""
        return bool(self._queue) and priority < self._queue[-1].turn.priority

    @property
    def has_hurried(self) -> bool:
        return bool(self._queue) and self._queue[0].turn <= _HURRIED

    def outstanding_cost(self, worker: Worker) -> int:
        return sum(batch.cost for batch in self._running.get(worker, ()))

    @property
    def due_s(self) -> float | None:
        """The time at which the first item stops waiting for others to share its batch."""
        return self._queue[0].due_s if self._queue else None

    @property
    def backlogged(self) -> bool:
        """Whether the queue ahead of a new one-item request can keep every worker busy."""
        return bool(self._queue) and self.is_backlogged_for(self._queue[-1].turn.priority)

    def is_backlogged_for(self, priority: float) -> bool:
        room = BATCHES_PER_WORKER * max(1, len(self.workers)) * self.limits.max_cost
        last = Turn(priority, self._requests + 2)
        ahead = takewhile(lambda entry: entry.turn <= last, self._queue)
        return any((room := room - entry.cost) <= 0 for entry in ahead)

    def next_batch(self, now_s: float) -> Batch[Worker] | None:
        """A batch for the worker with the least outstanding cost, if one is due and it has room.

        A batch is formed only once there is room, so items that arrive meanwhile share it.
        """
        if not self._queue or (now_s < (first := self._queue[0]).due_s and not self._full()):
            return None
        is_suspect = first.turn == _SUSPECTS
        if not (free := [worker for worker in self.workers if self._takes(worker, is_suspect)]):
            return None
        without_long = [w for w in free if not any(b.is_long for b in self._running.get(w, ()))]
        is_long = first.is_long and bool(without_long)
        keys, cost = ([first.key], first.cost) if is_suspect or is_long else self._pack()
        if not keys:
            return None
        for key in keys:
            self.withdraw(key)
        worker = min(without_long or free, key=self._rank)
        if worker in self.hosts:
            self._last_turn[worker] = next(self._turns)
        batch = Batch(worker, tuple(keys), cost, self.limits.bucket_for(cost), is_suspect, is_long)
        self._running.setdefault(worker, []).append(batch)
        return batch

    def finish(self, batch: Batch[Worker]) -> None:
        self._running[batch.worker].remove(batch)
        if not self._running[batch.worker]:
            del self._running[batch.worker]

    def _rank(self, worker: Worker) -> tuple[int, int, int]:
        """Order workers by outstanding cost, then by their engine's load, then round robin.

        The engine's load counts because a tower slows the engine whose GPU it shares.
        """
        stalled = self.engine_load[self.hosts[worker]] if worker in self.hosts else 0
        return self.outstanding_cost(worker), stalled, self._last_turn[worker]

    def _takes(self, worker: Worker, suspect: bool) -> bool:
        running = self._running.get(worker)
        return not running or not (
            suspect or running[0].is_suspect or len(running) == BATCHES_PER_WORKER
        )

    def _full(self) -> bool:
        max_items = self.limits.max_items or LOOKAHEAD
        return self.waiting_cost >= self.limits.max_cost or len(self._queue) >= max_items

    def _budget(self) -> int:
        """The next batch's budget. Idle workers split the queue, as two halves finish sooner."""
        idle = max(1, sum(worker not in self._running for worker in self.workers))
        return min(self.limits.max_cost, -(-self.waiting_cost // idle))

    def _pack(self) -> tuple[list[Key], int]:
        """Fill a batch by first fit.

        The first item always goes, alone if it is over the budget, so that no item starves.
        """
        keys: list[Key] = []
        total, budget = 0, self._budget()
        for entry in islice((each for each in self._queue if not each.is_long), LOOKAHEAD):
            if not keys or total + entry.cost <= budget:
                keys.append(entry.key)
                total += entry.cost
            if total >= budget or len(keys) == self.limits.max_items:
                break
        return keys, total
