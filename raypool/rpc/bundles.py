"""Calls that a front end makes at the same moment share Ray calls, and still end on their own.

Ray's cost is by the call, and dwarfs the router's own. No call waits for company: bundles form when
an event loop is so busy that several are made in one of its turns.
"""

import asyncio
from collections.abc import Collection
from itertools import count
from typing import Any, TypeAlias
from uuid import uuid4

from ray.actor import ActorHandle

from raypool.errors import LostError, RaypoolError, as_raypool_error
from raypool.rpc.actor import Actor, call
from raypool.types import SMALL_BYTES

Calls: TypeAlias = dict[str, tuple[str, tuple[Any, ...]]]
"""By ticket, the method and its arguments."""
Results: TypeAlias = dict[str, Any]
"""By ticket. An error is a result too."""
_MAX_CALLS = 64
_UNCOLLECTED_S = 30


class TakesBundles(Actor):
    def __init__(self) -> None:
        super().__init__()
        self._bundled: dict[str, asyncio.Task[Any]] = {}

    async def submit(self, calls: Calls) -> Results:
        """Returns what ends at once. If it waited, Ray would keep every call's files meanwhile."""
        for ticket, (method, args) in calls.items():
            self._bundled[ticket] = task = asyncio.create_task(self._result(method, args))
            task.set_name(ticket)
            task.add_done_callback(self._expire)
        await asyncio.sleep(0)
        return self._ended(calls)

    async def collect(self, tickets: list[str]) -> Results:
        """Waits until any of these has ended."""
        if all(ticket in self._bundled for ticket in tickets):
            tasks = [self._bundled[ticket] for ticket in tickets]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return self._ended(tickets)

    async def abandon(self, ticket: str) -> None:
        if task := self._bundled.pop(ticket, None):
            task.cancel()

    async def _result(self, method: str, args: tuple[Any, ...]) -> Any:
        try:
            return await getattr(self, method)(*args)
        except Exception as error:
            return as_raypool_error(error)

    def _ended(self, tickets: Collection[str]) -> Results:
        results: Results = {}
        for ticket in tickets:
            if ticket not in self._bundled:
                results[ticket] = LostError("the call was abandoned, or not collected in time")
            elif self._bundled[ticket].done():
                results[ticket] = self._bundled.pop(ticket).result()
        return results

    def _expire(self, task: asyncio.Task[Any]) -> None:
        """Its front end may have died."""
        if (ticket := task.get_name()) in self._bundled:
            task.get_loop().call_later(_UNCOLLECTED_S, self._bundled.pop, ticket, None)


class Bundler:
    def __init__(self, actor: ActorHandle, role: str) -> None:
        self._actor, self._role = actor, role
        self._tickets = map(f"{uuid4().hex}.{{}}".format, count())
        self._gathering: Calls = {}
        self._gathered_bytes = 0
        self._waiters: dict[str, asyncio.Future[Any]] = {}
        self._receivers: set[asyncio.Task[None]] = set()

    async def call(self, method: str, *args: Any, nbytes: int = 0) -> Any:
        """Raises the `RaypoolError` that the method raises, or returns to spare a traceback.

        `nbytes` is what the arguments carry. Ray would put a large bundle in its object store, on
        this loop, and that blocks while the store is full.
        """
        is_full = len(self._gathering) == _MAX_CALLS or self._gathered_bytes + nbytes > SMALL_BYTES
        if self._gathering and is_full:
            self._send()
        self._gathered_bytes = nbytes + (self._gathered_bytes if self._gathering else 0)
        ticket = next(self._tickets)
        self._gathering[ticket] = method, args
        self._waiters[ticket] = waiter = asyncio.get_running_loop().create_future()
        try:
            await asyncio.sleep(0)  # the rest of this turn's calls join
            if self._gathering.keys() == {ticket}:
                del self._gathering[ticket], self._waiters[ticket]
                result = await self._call(method, *args)
            else:
                if ticket in self._gathering:
                    self._send()
                result = await waiter
        finally:
            # Its waiter is left only if it was cancelled, before or after it was sent.
            if self._waiters.pop(ticket, None) and not self._gathering.pop(ticket, None):
                self._actor.abandon.remote(ticket)
        if isinstance(result, RaypoolError):
            raise result
        return result

    async def _call(self, method: str, *args: Any) -> Any:
        return await call(getattr(self._actor, method).remote(*args), self._role)

    def _send(self) -> None:
        calls, self._gathering = self._gathering, {}
        self._receivers.add(task := asyncio.create_task(self._receive(calls)))
        task.add_done_callback(self._receivers.discard)

    async def _receive(self, calls: Calls) -> None:
        tickets = [*calls]
        try:
            tickets = self._answer(tickets, await self._call("submit", calls))
            calls.clear()
            for ticket in tickets:
                if ticket not in self._waiters:  # its `abandon` may have overtaken the bundle
                    self._actor.abandon.remote(ticket)
            while tickets := [ticket for ticket in tickets if ticket in self._waiters]:
                self._answer(tickets, await self._call("collect", tickets))
        except Exception as error:
            self._answer(tickets, dict.fromkeys(tickets, as_raypool_error(error)))

    def _answer(self, tickets: list[str], results: Results) -> list[str]:
        """Returns the tickets that have no result yet."""
        for ticket, result in results.items():
            if (waiter := self._waiters.pop(ticket, None)) and not waiter.done():
                waiter.set_result(result)
        return [ticket for ticket in tickets if ticket not in results]
