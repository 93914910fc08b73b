"""An actor's end of its channels. It runs their calls, and sends back what they yield and return.

One Ray call, `exchange`, does both. It brings new calls, waits, and returns the messages of any of
the channel's calls. So a lone call costs one Ray call, and so do many calls that end together.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple, TypeAlias

from raypool.errors import LostError, UnavailableError, as_raypool_error
from raypool.lru import LruCache
from raypool.runtime.actor import Actor

Calls: TypeAlias = dict[int, tuple[str, tuple[Any, ...]]]
"""New calls by their numbers, each as a method's name and its arguments."""
MessageKind: TypeAlias = Literal["yield", "return", "raise"]

WAIT_S = 5
"""How long an exchange waits for a message."""
LEASE_S = 60
"""After this long without an exchange, a channel's process is taken to be dead."""
_REMEMBERED = 10_000


class Message(NamedTuple):
    """One value that a call has yielded, returned or raised."""

    call: int
    position: int
    """The message's position within its call. Ray may deliver two exchanges out of order."""
    kind: MessageKind
    value: Any


class Service(Actor):
    """An actor that serves the calls and streams of `Channel`s."""

    def __init__(self) -> None:
        super().__init__()
        self._channels: dict[str, _Channel] = {}
        self._expired = LruCache[bool](_REMEMBERED)
        self._cancelled_early = LruCache[bool](_REMEMBERED)

    @property
    def served(self) -> Sequence[object]:
        """The objects whose methods a channel calls. A channel finds a method by its name."""
        return (self,)

    async def exchange(self, name: str, calls: Calls) -> list[Message]:
        """Start these calls, and wait for the next messages of the channel with this name."""
        if name in self._expired:
            raise LostError(f"its caller was silent for {LEASE_S} s, so its calls ended")
        if (channel := self._channels.get(name)) is None:
            channel = self._channels[name] = _Channel()
            self._watch(name)
        for number, (method, args) in calls.items():
            if f"{name} {number}" not in self._cancelled_early:
                channel.start(number, partial(self._invoke, method, args))
        return await channel.take()

    async def cancel(self, name: str, numbers: list[int]) -> None:
        channel = self._channels.get(name)
        for number in numbers:
            if not (channel and channel.cancel(number)):
                # The cancellation may have overtaken the exchange that brings the call.
                self._cancelled_early.put(f"{name} {number}", True, 1)

    def _invoke(self, method: str, args: tuple[Any, ...]) -> Any:
        (owner,) = (each for each in self.served if hasattr(each, method))
        return getattr(owner, method)(*args)

    def _watch(self, name: str) -> None:
        """End a channel's calls once its lease is over, as others may be waiting behind them."""
        loop, channel = asyncio.get_running_loop(), self._channels[name]
        if (left_s := channel.heard_at + LEASE_S - loop.time()) > 0:
            loop.call_later(left_s, self._watch, name)
            return
        del self._channels[name]
        if channel.running or channel.messages:
            self._expired.put(name, True, 1)
        for number in [*channel.running]:
            channel.cancel(number)


class _Channel:
    def __init__(self) -> None:
        self.running: dict[int, asyncio.Task[None]] = {}
        self.messages: list[Message] = []
        self._loop = asyncio.get_running_loop()
        self.heard_at = self._loop.time()
        self._exchanges: deque[asyncio.Future[list[Message]]] = deque()
        self._is_flush_due = False

    def start(self, number: int, invoke: Callable[[], Any]) -> None:
        self.running[number] = asyncio.create_task(self._run(number, invoke))

    def cancel(self, number: int) -> bool:
        """End a call and drop its messages. Returns whether it was running."""
        self.messages = [message for message in self.messages if message.call != number]
        self._flush_soon()
        return number in self.running and self.running.pop(number).cancel()

    async def take(self) -> list[Message]:
        self.heard_at = self._loop.time()
        self._exchanges.append(exchange := self._loop.create_future())
        if self.messages or len(self._exchanges) > len(self.running):
            self._flush_soon()
        timer = self._loop.call_later(WAIT_S, self._answer_oldest)
        try:
            return await exchange
        finally:
            timer.cancel()

    async def _run(self, number: int, invoke: Callable[[], Any]) -> None:
        positions = count()

        def post(kind: MessageKind, value: Any) -> None:
            if number in self.running:  # otherwise nobody is listening
                self.messages.append(Message(number, next(positions), kind, value))
                self._flush_soon()

        try:
            if isinstance(work := invoke(), AsyncGenerator):
                async with aclosing(work):
                    async for value in work:
                        post("yield", value)
                post("return", None)
            else:
                post("return", await work)
        except Exception as error:
            post("raise", as_raypool_error(error))
        except asyncio.CancelledError:
            post("raise", UnavailableError("the call was cancelled inside its actor"))
            raise
        finally:
            self.running.pop(number, None)

    def _flush_soon(self) -> None:
        """Flush after this turn of the loop, so that all of the turn's messages leave together."""
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        if self.messages:
            self._answer_oldest()
        while len(self._exchanges) > len(self.running):
            self._answer_oldest()

    def _answer_oldest(self) -> None:
        """Reply to the oldest waiting exchange.

        Ray keeps an exchange's arguments alive until it ends, and they may be large files.
        """
        if self._exchanges:
            self._exchanges.popleft().set_result(self.messages)
            self.messages = []
