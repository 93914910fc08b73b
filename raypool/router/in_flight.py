"""Work in flight, shared by everyone who asks for the same key."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from raypool.errors import RaypoolError
from raypool.protocol.media import Key

Subject = TypeVar("Subject")
Result = TypeVar("Result")


@dataclass
class _Work(Generic[Subject, Result]):
    subject: Subject
    waiters: set["asyncio.Future[Result | RaypoolError]"] = field(default_factory=set)


class InFlight(Generic[Subject, Result]):
    """The unfinished work for each key, and the callers that wait for it."""

    def __init__(self, withdraw: Callable[[Key], bool]) -> None:
        """`withdraw` is called to drop work that nobody waits for, and returns whether it could."""
        self._work: dict[Key, _Work[Subject, Result]] = {}
        self._withdraw = withdraw

    def __len__(self) -> int:
        return len(self._work)

    def __contains__(self, key: Key) -> bool:
        return key in self._work

    def __getitem__(self, key: Key) -> Subject:
        return self._work[key].subject

    @property
    def waiters(self) -> int:
        return sum(len(work.waiters) for work in self._work.values())

    def get(self, key: Key) -> Subject | None:
        work = self._work.get(key)
        return None if work is None else work.subject

    def is_wanted(self, key: Key) -> bool:
        return bool(self._work[key].waiters)

    def claim(self, key: Key, subject: Subject) -> None:
        self._work[key] = _Work(subject)

    def join(self, key: Key) -> "asyncio.Future[Result | RaypoolError]":
        """Wait for a key's result. Each caller gets its own future, and so can cancel alone."""
        work = self._work[key]
        waiter = asyncio.get_running_loop().create_future()
        work.waiters.add(waiter)

        def leave(_: object) -> None:
            work.waiters.discard(waiter)
            if not work.waiters and self._work.get(key) is work and self._withdraw(key):
                del self._work[key]

        waiter.add_done_callback(leave)
        return waiter

    def finish(self, key: Key, outcome: Result | RaypoolError) -> None:
        for waiter in self._work.pop(key).waiters:
            if not waiter.done():
                waiter.set_result(outcome)
