"""Work in flight, shared by everyone who asks for the same key."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from raypool.errors import RaypoolError
from raypool.types import Key

Subject = TypeVar("Subject")
Result = TypeVar("Result")


@dataclass
class _Flight(Generic[Subject, Result]):
    subject: Subject
    waiters: set["asyncio.Future[Result | RaypoolError]"] = field(default_factory=set)


class Flights(Generic[Subject, Result]):
    def __init__(self, withdraw: Callable[[Key], bool]) -> None:
        """`withdraw` is asked to drop work that nobody waits for, and says whether it could."""
        self._flights: dict[Key, _Flight[Subject, Result]] = {}
        self._withdraw = withdraw

    def __len__(self) -> int:
        return len(self._flights)

    def __contains__(self, key: Key) -> bool:
        return key in self._flights

    def __getitem__(self, key: Key) -> Subject:
        return self._flights[key].subject

    @property
    def waiters(self) -> int:
        return sum(len(flight.waiters) for flight in self._flights.values())

    def get(self, key: Key) -> Subject | None:
        flight = self._flights.get(key)
        return None if flight is None else flight.subject

    def is_wanted(self, key: Key) -> bool:
        return bool(self._flights[key].waiters)

    def claim(self, key: Key, subject: Subject) -> None:
        self._flights[key] = _Flight(subject)

    def join(self, key: Key) -> "asyncio.Future[Result | RaypoolError]":
        """A future of this caller's own, so that cancelling it disturbs nobody else."""
        flight = self._flights[key]
        waiter = asyncio.get_running_loop().create_future()
        flight.waiters.add(waiter)

        def leave(_: object) -> None:
            flight.waiters.discard(waiter)
            if not flight.waiters and self._flights.get(key) is flight and self._withdraw(key):
                del self._flights[key]

        waiter.add_done_callback(leave)
        return waiter

    def land(self, key: Key, outcome: Result | RaypoolError) -> None:
        for waiter in self._flights.pop(key).waiters:
            if not waiter.done():
                waiter.set_result(outcome)
