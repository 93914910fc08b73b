"""Calls that a front end makes at the same moment share one Ray call, and still end on their own.

Ray's cost is by the call, and dwarfs the router's own. No call waits for company: bundles form when
an event loop is so busy that several are made in one of its turns.
"""

import asyncio
from collections.abc import AsyncIterator
from itertools import count
from typing import Any, TypeAlias
from uuid import uuid4

from ray.actor import ActorHandle
from ray.exceptions import RayError

from raypool.actors.base import Actor, call, unwrap
from raypool.errors import RaypoolError, describe

Calls: TypeAlias = dict[str, tuple[str, tuple[Any, ...]]]
"""By ticket, the method and its arguments."""
_MAX_CALLS = 64


class TakesBundles(Actor):
    def __init__(self) -> None:
        super().__init__()
        self._bundled: dict[str, asyncio.Task[Any]] = {}

    async def bundle(self, calls: Calls) -> AsyncIterator[dict[str, Any]]:
        """Each result as soon as it is there, with any others that are. An error is a result."""
        tasks = {asyncio.create_task(self._result(*c)): ticket for ticket, c in calls.items()}
        self._bundled.update({ticket: task for task, ticket in tasks.items()})
        try:
            while tasks:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                ended = {tasks.pop(task): task for task in done}
                yield {t: task.result() for t, task in ended.items() if not task.cancelled()}
        finally:
            for ticket in calls:
                self._bundled.pop(ticket).cancel()

    async def abandon(self, ticket: str) -> None:
        if task := self._bundled.get(ticket):
            task.cancel()

    async def _result(self, method: str, args: tuple[Any, ...]) -> Any:
        try:
            return await getattr(self, method)(*args)
        except Exception as error:
            return error if isinstance(error, RaypoolError) else RaypoolError(describe(error))


class Bundler:
    def __init__(self, actor: ActorHandle, role: str) -> None:
        self._actor, self._role = actor, role
        self._tickets = map(f"{uuid4().hex}.{{}}".format, count())
        self._gathering: Calls = {}
        self._waiters: dict[str, asyncio.Future[Any]] = {}
        self._receivers: set[asyncio.Task[None]] = set()

    async def call(self, method: str, *args: Any) -> Any:
        """Raises the `RaypoolError` that the method raises, or returns to spare a traceback."""
        if len(self._gathering) == _MAX_CALLS:
            self._send()
        ticket = next(self._tickets)
        self._gathering[ticket] = method, args
        self._waiters[ticket] = waiter = asyncio.get_running_loop().create_future()
        try:
            await asyncio.sleep(0)  # the rest of this turn's calls join
            if ticket in self._gathering and len(self._gathering) == 1:
                del self._gathering[ticket], self._waiters[ticket]
                result = await call(getattr(self._actor, method).remote(*args), self._role)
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

    def _send(self) -> None:
        calls, self._gathering = self._gathering, {}
        self._receivers.add(task := asyncio.create_task(self._receive(calls)))
        task.add_done_callback(self._receivers.discard)

    async def _receive(self, calls: Calls) -> None:
        calls = {ticket: c for ticket, c in calls.items() if ticket in self._waiters}
        try:
            async for results in self._actor.bundle.remote(calls):
                for ticket, result in (await results).items():
                    self._answer(ticket, result)
        except Exception as error:
            for ticket in calls:
                self._answer(ticket, self._as_result(error))

    def _as_result(self, error: Exception) -> RaypoolError:
        if isinstance(error, RayError):
            return unwrap(error, self._role)
        return RaypoolError(describe(error))

    def _answer(self, ticket: str, result: Any) -> None:
        if (waiter := self._waiters.pop(ticket, None)) and not waiter.done():
            waiter.set_result(result)
