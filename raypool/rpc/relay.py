"""Carries an engine's outputs to a front end, in one message for all the streams of a step.

A Ray generator would send one for each token of each stream, which costs more than making its
event does. Here a request is one call, which returns the outputs that no message has carried.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

from ray import ObjectRef
from ray.actor import ActorHandle

from raypool.errors import RaypoolError
from raypool.rpc.actor import call

Outputs: TypeAlias = AsyncGenerator[Any, None]
_POLL_S = 5


class Ticket(NamedTuple):
    inbox: str
    number: int


class Ending(NamedTuple):
    total: int
    last: list[Any]
    """Those of the total that were not taken."""
    error: RaypoolError | None


class Outbox:
    """The engine's side. It holds nothing longer than the call that it belongs to."""

    def __init__(self) -> None:
        self._untaken: dict[Ticket, list[Any]] = {}
        self._takers: dict[str, asyncio.Event] = {}

    async def post(self, ticket: Ticket, outputs: Outputs) -> Ending:
        total, error = 0, None
        try:
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    total += 1
                    self._untaken.setdefault(ticket, []).append(output)
                    if not output.finished and ticket.inbox in self._takers:
                        self._takers[ticket.inbox].set()
        except RaypoolError as failure:
            error = failure
        finally:
            last = self._untaken.pop(ticket, [])
        return Ending(total, last, error)

    async def take(self, inbox: str) -> dict[Ticket, list[Any]]:
        """Waits for outputs, but not for ever, as the front end may have died."""
        if not any(ticket.inbox == inbox for ticket in self._untaken):
            self._takers[inbox] = posted = asyncio.Event()
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(posted.wait(), _POLL_S)
            finally:
                self._takers.pop(inbox, None)
        return {t: self._untaken.pop(t) for t in [*self._untaken] if t.inbox == inbox}


class Inbox:
    """A front end's side, for one engine actor."""

    def __init__(self, engine: ActorHandle) -> None:
        self.engine = engine
        self._id, self._numbers = uuid4().hex, count()
        self._open: dict[Ticket, asyncio.Queue[Any]] = {}
        self._taking: asyncio.Task[None] | None = None

    async def receive(self, send: Callable[[Ticket], ObjectRef]) -> Outputs:
        """The outputs of the call that `send` makes. Closing this cancels that call."""
        ticket = Ticket(self._id, next(self._numbers))
        self._open[ticket] = queue = asyncio.Queue[Any]()

        async def run() -> None:
            queue.put_nowait(await _outcome(partial(send, ticket)))

        running = asyncio.create_task(run())
        if self._taking is None or self._taking.done():
            self._taking = asyncio.create_task(self._keep_taking())
        try:
            end, received = None, 0
            while end is None or received < end.total - len(end.last):  # it may overtake a message
                if isinstance(item := await queue.get(), Ending):
                    end = item
                elif isinstance(item, Exception):
                    raise item
                else:
                    received += 1
                    yield item
            for output in end.last:
                yield output
            if end.error:
                raise end.error
        finally:
            self._open.pop(ticket, None)
            running.cancel()

    def close(self) -> None:
        if self._taking is not None:
            self._taking.cancel()

    async def _keep_taking(self) -> None:
        while self._open:
            taken = await _outcome(partial(self.engine.take.remote, self._id))
            if isinstance(taken, Exception):  # that message may have held any stream's outputs
                self._id = uuid4().hex  # or, if it is still waiting, it would take the next ones'
                while self._open:
                    self._open.popitem()[1].put_nowait(taken)
                return
            for ticket in taken.keys() & self._open.keys():
                for output in taken[ticket]:
                    self._open[ticket].put_nowait(output)


async def _outcome(send: Callable[[], ObjectRef]) -> Any:
    """The result, or the error for a stream to raise."""
    try:
        return await call(send(), "engine")
    except Exception as error:
        return error
