"""One generation's messages from its engine: outputs, and requests for embeddings or pixels."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Sequence
from contextvars import copy_context
from typing import Any

from raypool.engine.actor import Engine
from raypool.errors import DiedError, RaypoolError, as_raypool_error
from raypool.frontend.context import stage_span
from raypool.frontend.media import RequestMedia
from raypool.protocol.engine import (
    AdaptedPixelRequest,
    EmbeddingRequest,
    EmbeddingWait,
    PixelRequest,
    SpoiledItem,
)
from raypool.protocol.media import Encoded, Prepared
from raypool.results import Trace
from raypool.runtime.channel import Channel

_SPOILED = "the encoder failed: the embeddings are not finite, or have the wrong shape"
_DEATH_REPORT_S = 2
"""How long to wait for the stream's own report of the engine's death, whose blame is more exact."""


class EngineStream:
    """Receives one generation's outputs, and sends the engine the embeddings that it asks for.

    Outputs that arrive before the previous one has been read are joined to it, as in vLLM. So a
    busy front end or a slow client gets several tokens at a time, and does not fall further behind.
    """

    def __init__(
        self,
        media: RequestMedia,
        engine: Channel,
        trace: Trace,
        is_delta: bool,
        claimed: Sequence[Prepared] = (),
    ) -> None:
        """With `is_delta`, an output holds only new tokens. Otherwise it replaces the last one.

        `claimed` has the items that the engine is to encode itself.
        """
        self._claimed = claimed
        self._media, self._engine, self._trace, self._is_delta = media, engine, trace, is_delta
        self._unread: Any = None
        self._has_ended = False
        self._error: RaypoolError | None = None
        self._changed = asyncio.Event()
        self._context = copy_context()
        self._tasks: list[asyncio.Task[None]] = []

    async def outputs(self) -> AsyncGenerator[Any, None]:
        """Yield the outputs. A failure to supply embeddings ends them, as the engine's own does."""
        if self._media.new:
            self._alongside(self._media.watch_encoders())
        try:
            while self._unread is not None or not self._has_ended:
                if (output := self._unread) is None:
                    self._changed.clear()
                    await self._changed.wait()
                else:
                    self._unread = None
                    yield output
            if self._error:
                raise self._error
        finally:
            self._has_ended = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def receive(self, value: Any) -> None:
        if self._has_ended:
            return
        if isinstance(value, EmbeddingRequest):
            self._alongside(self._supply(value))
        elif isinstance(value, PixelRequest):
            self._alongside(self._supply_pixels(value))
        elif isinstance(value, AdaptedPixelRequest):
            self._alongside(self._supply_adapted(value))
        elif isinstance(value, EmbeddingWait):
            self._trace.seconds["encode"] += value.seconds
        elif isinstance(value, SpoiledItem):
            self.end(self._media.about(value.key, RaypoolError(_SPOILED)))
        elif self._unread is None:
            self._unread = value
            self._changed.set()
        else:
            self._unread.add(value, aggregate=self._is_delta)

    def end(self, error: RaypoolError | None) -> None:
        if not self._has_ended:
            self._has_ended, self._error = True, error
            self._changed.set()

    def _alongside(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a task in the request's context. If the task fails, so does the stream."""
        self._tasks.append(task := asyncio.create_task(work, context=self._context.copy()))
        task.add_done_callback(self._end_if_failed)

    def _end_if_failed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.end(as_raypool_error(error))

    async def _supply(self, asked: EmbeddingRequest) -> None:
        async def send(item: Encoded) -> None:
            with stage_span("copy"):
                await self._engine.call(Engine.supply, asked.ticket, item.rows, item.tower)

        with stage_span("supply"):
            await _after_death_report(self._media.use(asked.key, send))

    async def _supply_pixels(self, asked: PixelRequest) -> None:
        items, self._claimed = self._claimed, ()
        await _after_death_report(self._engine.call(Engine.supply_pixels, asked.ticket, items))

    async def _supply_adapted(self, asked: AdaptedPixelRequest) -> None:
        async def send(item: Prepared) -> None:
            await self._engine.call(Engine.supply_adapted, asked.ticket, item)

        await _after_death_report(self._media.use_adapted(asked.key, send))


async def _after_death_report(supplying: Awaitable[None]) -> None:
    try:
        await supplying
    except DiedError:
        await asyncio.sleep(_DEATH_REPORT_S)
        raise
