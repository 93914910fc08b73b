"""Answers an engine's requests for embeddings, which arrive among a generation's outputs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from raypool.engine.actor import Engine
from raypool.frontend.context import stage_span
from raypool.frontend.media import RequestMedia
from raypool.protocol.engine import EmbeddingRequest, EmbeddingWait
from raypool.protocol.media import Encoded
from raypool.results import Trace
from raypool.runtime.calls import Merged
from raypool.runtime.channel import Channel


class Supply:
    """Sends an engine the embeddings that it asks for during one generation."""

    def __init__(self, images: RequestMedia, engine: Channel, trace: Trace) -> None:
        self._images, self._engine, self._trace = images, engine, trace

    async def outputs(self, stream: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """Yield the generation's outputs, and answer the requests for embeddings among them.

        A failure to supply embeddings ends the stream, which aborts the request in the engine.
        """
        merged = Merged[Any]()

        async def sorted_out() -> AsyncGenerator[Any, None]:
            async with aclosing(stream):
                async for message in stream:
                    if isinstance(message, EmbeddingRequest):
                        merged.watch(self._answer(message))
                    elif isinstance(message, EmbeddingWait):
                        self._trace.seconds["encode"] += message.seconds
                    else:
                        yield message

        if self._images.new:
            merged.watch(self._images.watch_encoders())
        async with aclosing(merged.of(sorted_out())) as outputs:
            async for output in outputs:
                yield output

    async def _answer(self, want: EmbeddingRequest) -> None:
        async def send(image: Encoded) -> None:
            with stage_span("copy"):
                await self._engine.call(Engine.supply, want.ticket, image.rows, image.tower)

        with stage_span("supply"):
            await self._images.use(want.key, send)
