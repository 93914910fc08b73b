"""Bounds the tensors and embeddings that one front end holds for its responses."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from typing import TypeVar

from pydantic import ByteSize

from raypool.errors import BadRequestError

T = TypeVar("T")
_BASE64_RATIO = 4 / 3
_FORECAST_AFTER_S = 0.25


class ResponseRoom:
    """A memory budget for responses. Requests that do not fit wait their turn, in order.

    A request of a few kilobytes can ask for gigabytes of tensors or embeddings.
    """

    def __init__(self, max_response_size: ByteSize) -> None:
        self._limit = max_response_size
        self.max_bytes = int(max_response_size / _BASE64_RATIO)
        """The limit in bytes of raw tensors, which grow by a third in base64."""
        self._held_bytes = 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def take(self, nbytes: int, until: ExitStack, before_waiting: Callable[[], None]) -> None:
        """Wait until `nbytes` fit in the budget, and reserve them until `until` is closed."""
        if nbytes > self.max_bytes:
            raise self.refusal()
        if self._turn.locked() or not self._fits(nbytes):
            before_waiting()
        async with self._turn:
            while not self._fits(nbytes):
                self._freed.clear()
                await self._freed.wait()
            self._held_bytes += nbytes
            until.callback(self._give_back, nbytes)

    async def unless_too_large(self, preparing: Awaitable[T], forecasts: AsyncIterator[int]) -> T:
        """Await `preparing`. If it is slow, refuse early once `forecasts` add up to too much."""

        async def until_too_large() -> None:
            await asyncio.sleep(_FORECAST_AFTER_S)
            total = 0
            async for nbytes in forecasts:
                if (total := total + nbytes) > self.max_bytes:
                    return
            await asyncio.Event().wait()

        prepared = asyncio.ensure_future(preparing)
        too_large = asyncio.create_task(until_too_large())
        try:
            await asyncio.wait([prepared, too_large], return_when=asyncio.FIRST_COMPLETED)
            if prepared.done():
                return prepared.result()
            too_large.result()  # which raises if a forecast has failed
            raise self.refusal()
        finally:
            prepared.cancel()
            too_large.cancel()

    def refusal(self) -> BadRequestError:
        limit = f"server.max_response_size ({self._limit.human_readable()})"
        return BadRequestError(f"the response would be larger than {limit}; send fewer items")

    def _fits(self, nbytes: int) -> bool:
        return self._held_bytes + nbytes <= self.max_bytes

    def _give_back(self, nbytes: int) -> None:
        self._held_bytes -= nbytes
        self._freed.set()
