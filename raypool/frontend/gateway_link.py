"""A `Client`'s connection to its pool's gateways, which outlives any one gateway or pool."""

import asyncio
import math
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from itertools import count
from typing import Any, TypeVar

from ray.actor import ActorHandle

from raypool.errors import RaypoolError, UnavailableError
from raypool.frontend.gateway import Gateway
from raypool.runtime.calls import call, detach, submit
from raypool.runtime.channel import Channel
from raypool.supervisor import cluster
from raypool.supervisor.actor import Supervisor

T = TypeVar("T")
_REFRESH_EVERY_S = 10
_MAX_TRIES = 3
"""A request is sent no more often, in case it is what ends the gateways."""


class GatewayLink:
    """Sends each call to one of the gateways. It belongs to the event loop of its first call."""

    def __init__(self, name: str, wait_s: float) -> None:
        self._name, self._wait_s = name, wait_s
        self._supervisor: ActorHandle | None = None
        self._channels: dict[ActorHandle, Channel] = {}
        self._is_closed, self._stale_at_s = False, math.inf
        self._refreshing: asyncio.Task[None] | None = None

    async def call(self, method: Callable[..., Awaitable[T]], *args: Any, nbytes: int = 0) -> T:
        """Call a method of `RemoteCalls`, and call again if its gateway or its pool has ended."""
        for tries in count(1):
            channel = await self._channel()
            try:
                return await channel.call(method, *args, nbytes=nbytes)
            except UnavailableError:
                if tries == _MAX_TRIES or not await self._has_ended(channel):
                    raise
        raise AssertionError

    async def call_once(self, method: Callable[..., Awaitable[T]], *args: Any) -> T:
        """For a call that must not be repeated. The gateways are checked before it."""
        await self._refresh()
        return await (await self._channel()).call(method, *args)

    async def stream(
        self, method: Callable[..., AsyncGenerator[T, None]], *args: Any, nbytes: int = 0
    ) -> AsyncGenerator[T, None]:
        """As `call`, for a method that yields. A stream that has begun is not repeated."""
        for tries in count(1):
            channel, has_begun = await self._channel(), False
            try:
                async with aclosing(channel.stream(method, *args, nbytes=nbytes)) as values:
                    async for value in values:
                        has_begun = True
                        yield value
                return
            except UnavailableError:
                if has_begun or tries == _MAX_TRIES or not await self._has_ended(channel):
                    raise

    async def close(self) -> None:
        self._is_closed = True
        if self._refreshing:
            self._refreshing.cancel()
        for channel in self._channels.values():
            channel.close()
        self._channels = {}

    async def _channel(self) -> Channel:
        if not self._channels:
            await self._refresh()
        elif time.monotonic() > self._stale_at_s:  # so that new gateways get their share
            self._stale_at_s = math.inf
            detach(self._refresh_quietly())
        return random.choice([*self._channels.values()])

    async def _refresh_quietly(self) -> None:
        with suppress(RaypoolError):
            await self._refresh()

    async def _has_ended(self, channel: Channel) -> bool:
        """Whether a failure was the gateway's or the whole pool's, and not the request's own."""
        await self._refresh()
        return channel.actor not in self._channels

    async def _refresh(self) -> None:
        """Ask for the gateways that serve now. Callers share one question."""
        if not self._is_closed:
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = asyncio.create_task(self._find_gateways())
            await asyncio.wait([refreshing := self._refreshing])
        if self._is_closed:
            raise UnavailableError("the client is closed")
        refreshing.result()

    async def _find_gateways(self) -> None:
        while True:
            if self._supervisor is not None:
                with suppress(UnavailableError):
                    asking = submit(self._supervisor, Supervisor.gateways, Gateway)
                    actors, known = await call(asking, "supervisor"), self._channels
                    self._channels = {a: known.get(a) or Channel(a, "gateway") for a in actors}
                    self._stale_at_s = time.monotonic() + _REFRESH_EVERY_S
                    return
            self._supervisor = await cluster.find_serving(self._name, self._wait_s)
