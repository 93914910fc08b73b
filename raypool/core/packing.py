"""Which waiting images form the next batch, and which encoder gets it."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from raypool.core.ladder import Ladder
from raypool.types import Key

SLOTS = 2
"""Batches per encoder: one runs while Ray moves the pixels of the next."""
LOOKAHEAD = 256
"""How far into the queue a batch looks for images that fit, which bounds the work per batch."""


@dataclass(frozen=True)
class Batch:
    encoder: int
    keys: tuple[Key, ...]
    cost: int
    rung: int | None


class Packer:
    def __init__(self, ladder: Ladder, encoders: int, max_wait_s: float = 0) -> None:
        self.ladder = ladder
        self.waiting_cost = 0
        self.outstanding_cost = [0] * encoders
        self._batches = [0] * encoders
        self._max_wait_s = max_wait_s
        self._waiting: OrderedDict[Key, tuple[int, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, key: Key, cost: int, now_s: float) -> None:
        assert key not in self._waiting, "a key in flight is joined, not queued again"
        self._waiting[key] = cost, now_s + self._max_wait_s
        self.waiting_cost += cost

    def withdraw(self, key: Key) -> bool:
        """Take an image out of the queue. False if it has already left in a batch."""
        if key not in self._waiting:
            return False
        self.waiting_cost -= self._waiting.pop(key)[0]
        return True

    @property
    def due_s(self) -> float | None:
        """When the oldest image stops waiting for company."""
        return next(iter(self._waiting.values()))[1] if self._waiting else None

    @property
    def backlogged(self) -> bool:
        """Whether what waits would fill every slot again."""
        return self.waiting_cost >= max(1, SLOTS * len(self._batches) * self.ladder.max_cost)

    def next_batch(self, now_s: float) -> Batch | None:
        """A batch for the encoder with the least outstanding cost, if one is due and has a slot.

        The slot comes first, so images that arrive while the encoders are busy share a batch.
        """
        free = [encoder for encoder, count in enumerate(self._batches) if count < SLOTS]
        if not free or (due_s := self.due_s) is None or (now_s < due_s and not self._full()):
            return None
        encoder = min(free, key=self.outstanding_cost.__getitem__)
        keys, cost = self._pack(self._budget())
        for key in keys:
            self.withdraw(key)
        self._batches[encoder] += 1
        self.outstanding_cost[encoder] += cost
        return Batch(encoder, tuple(keys), cost, self.ladder.rung_for(cost))

    def finish(self, batch: Batch) -> None:
        self._batches[batch.encoder] -= 1
        self.outstanding_cost[batch.encoder] -= batch.cost

    def _full(self) -> bool:
        max_items = self.ladder.max_items or LOOKAHEAD
        return self.waiting_cost >= self.ladder.max_cost or len(self._waiting) >= max_items

    def _budget(self) -> int:
        """Idle encoders share what is waiting: two halves finish sooner than one whole."""
        idle = max(1, self._batches.count(0))
        return min(self.ladder.max_cost, -(-self.waiting_cost // idle))

    def _pack(self, budget: int) -> tuple[list[Key], int]:
        """First fit. The oldest image always goes, alone if it is over budget, so none starves."""
        keys: list[Key] = []
        total = 0
        for key, (cost, _) in islice(self._waiting.items(), LOOKAHEAD):
            if not keys or total + cost <= budget:
                keys.append(key)
                total += cost
            if total >= budget or len(keys) == self.ladder.max_items:
                break
        return keys, total
