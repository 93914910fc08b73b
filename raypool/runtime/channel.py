"""A caller's end of its calls and streams to one actor. `service.py` is the other end.

One Ray call costs more than most of what the router does. So the calls that are made in one turn of
the event loop travel in one Ray call, an exchange, but each still ends on its own. No call is
delayed to wait for others.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from itertools import count
from typing import Any, TypeVar, TypeVarTuple
from uuid import uuid4

from ray.actor import ActorHandle
from ray.exceptions import RayError

from raypool.errors import RaypoolError, UnavailableError, as_raypool_error
from raypool.protocol.media import SMALL_BYTES
from raypool.runtime.calls import detach, unwrap
from raypool.runtime.service import Calls, Message

T = TypeVar("T")
Args = TypeVarTuple("Args")
_MAX_CALLS = 64


class _Inbox:
    """Collects the messages of one call, and hands them out in order."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._messages: dict[int, Message] = {}
        self._next = 0
        self._failure: RaypoolError | None = None
        self._changed = asyncio.Event()

    def put(self, message: Message) -> None:
        self._messages[message.position] = message
        self._changed.set()

    def fail(self, failure: RaypoolError) -> None:
        self._failure = failure
        self._changed.set()

    async def get(self) -> Message:
        while self._next not in self._messages:
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        message = self._messages.pop(self._next)
        self._next += 1
        if message.kind == "raise":
            raise message.value
        return message


class Channel:
    """A connection to one `Service` actor, which carries many calls and streams.

    A channel belongs to one event loop. Leaving a call or a stream early cancels it in the actor.
    """

    def __init__(self, actor: ActorHandle, role: str) -> None:
        self.actor, self._role = actor, role
        self._name = uuid4().hex
        self._numbers = count()
        self._unsent: Calls = {}
        self._unsent_bytes = 0
        self._inboxes: dict[int, _Inbox] = {}
        """The inboxes of the calls whose callers are still listening, by number."""
        self._running: set[int] = set()
        """The calls in `_inboxes` that have been sent, and whose last message has not arrived."""
        self._exchanges: set[asyncio.Task[None]] = set()
        self._closed: RaypoolError | None = None

    async def call(
        self, method: Callable[[Any, *Args], Awaitable[T]], *args: *Args, nbytes: int = 0
    ) -> T:
        """Call a method of the actor's `served` object. `nbytes` is the size of large arguments."""
        inbox = self._open(method.__name__, args, nbytes)
        try:
            return (await inbox.get()).value
        finally:
            self._leave(inbox)

    async def stream(
        self, method: Callable[[Any, *Args], AsyncGenerator[T, None]], *args: *Args, nbytes: int = 0
    ) -> AsyncGenerator[T, None]:
        """As `call`, for a method that yields."""
        inbox = self._open(method.__name__, args, nbytes)
        try:
            while (message := await inbox.get()).kind == "yield":
                yield message.value
        finally:
            self._leave(inbox)

    def tell(self, method: Callable[[Any, *Args], Awaitable[None]], *args: *Args) -> None:
        """As `call`, for a caller that cannot wait, and does not mind if the call fails."""

        async def call() -> None:
            with suppress(UnavailableError):
                await self.call(method, *args)

        detach(call())

    def close(self) -> None:
        """Fail every open call and stream, and every later one."""
        self._closed = UnavailableError("the pool is closed")
        self._start_afresh(self._closed)

    def _open(self, method: str, args: tuple[Any, ...], nbytes: int) -> _Inbox:
        if self._closed:
            raise self._closed
        # Ray would put a larger exchange in its store, on this loop, which blocks if that is full.
        if len(self._unsent) == _MAX_CALLS or self._unsent_bytes + nbytes > SMALL_BYTES:
            self._send()
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send)
        number = next(self._numbers)
        self._unsent[number] = method, args
        self._unsent_bytes += nbytes
        self._inboxes[number] = inbox = _Inbox(number)
        return inbox

    def _leave(self, inbox: _Inbox) -> None:
        self._inboxes.pop(inbox.number, None)
        self._unsent.pop(inbox.number, None)
        if inbox.number in self._running:
            self._running.remove(inbox.number)
            self.actor.cancel.remote(self._name, [inbox.number])

    def _send(self) -> None:
        """Send the new calls. While any call runs, keep an exchange waiting for its messages."""
        calls, self._unsent, self._unsent_bytes = self._unsent, {}, 0
        if not calls and (self._exchanges or not self._running):
            return
        try:
            reply = self.actor.exchange.remote(self._name, calls)
        except Exception as error:  # such as an argument that does not pickle
            for number in calls or self._running:
                self._inboxes[number].fail(as_raypool_error(error))
            if calls:
                self._send()
            return
        self._running.update(calls)
        # Use an empty context, or each exchange would keep the first caller's request alive.
        self._exchanges.add(asyncio.create_task(self._receive(reply), context=Context()))

    async def _receive(self, reply: Awaitable[list[Message]]) -> None:
        try:
            messages = await reply
        except Exception as error:
            is_rays = isinstance(error, RayError)
            self._start_afresh(unwrap(error, self._role) if is_rays else as_raypool_error(error))
            return
        self._exchanges.discard(asyncio.current_task())
        for message in messages:
            if inbox := self._inboxes.get(message.call):
                inbox.put(message)
                if message.kind != "yield":
                    self._running.discard(message.call)
        self._send()

    def _start_afresh(self, failure: RaypoolError) -> None:
        """Fail every open call, since a failed exchange may have held any call's messages.

        The channel takes a new name. Under the old name, an exchange that still waits in the actor
        would deliver later calls' messages to a task that no longer listens.
        """
        for inbox in self._inboxes.values():
            inbox.fail(failure)
        for task in self._exchanges:
            task.cancel()
        if self._running:
            self.actor.cancel.remote(self._name, [*self._running])
        self._name = uuid4().hex
        self._unsent, self._unsent_bytes = {}, 0
        self._inboxes, self._running, self._exchanges = {}, set(), set()
