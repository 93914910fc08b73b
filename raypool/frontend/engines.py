"""A request's side of the engines: which one, its outputs, and another if that one dies."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from raypool.core.affinity import Affinity, prefix_blocks
from raypool.errors import BadRequestError, LostError, OverloadedError, UnavailableError
from raypool.frontend.images import RequestImages
from raypool.frontend.link import Link
from raypool.frontend.supply import Supply
from raypool.rpc.actor import gather_or_cancel
from raypool.rpc.channel import Channel
from raypool.types import EngineCache, Generation
from raypool.vllm_ext.openai.context import RequestContext
from raypool.workers.engine import Engine

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Engines:
    def __init__(self, link: Link, count: int, width: int) -> None:
        """`width` is that of a row, as the encoders measured it."""
        self._link, self._width = link, width
        self._affinity = Affinity(count)
        self._channels: dict[int, Channel] = {}

    async def generate(
        self, images: RequestImages, generation: Generation, request: RequestContext
    ) -> AsyncGenerator[Any, None]:
        """Unless it streams, a generation has one output, so it can be retried until its end."""
        link, deaths, has_output = self._link, 0, False
        blocks = prefix_blocks(*generation.prefix) if len(self._affinity.load) > 1 else []
        while True:
            index = await link.persist(lambda: self._choose(generation.engine, blocks), "an engine")
            try:
                run = self._run(index, images, generation, request)
                async with contextlib.aclosing(run):
                    async for output in run:
                        has_output = True
                        yield output
                return
            except OverloadedError as error:
                if not link.waits:
                    raise
                await asyncio.sleep(error.retry_after_s)
            except UnavailableError as error:
                deaths += not isinstance(error, LostError)
                if has_output or deaths >= link.config.max_tries:
                    logger.warning("Request %r is given up: %s", generation.request_id, error)
                    raise
                logger.warning("Request %r is tried again: %s", generation.request_id, error)
                link.events.count("retries")
                await link.refresh()

    async def _choose(self, wanted: int | None, blocks: Sequence[int]) -> int:
        if wanted is not None and wanted not in self._affinity.load:
            count = len(self._affinity.load)
            raise BadRequestError(f"data_parallel_rank {wanted} is out of range [0, {count})")
        serving = [i for i in self._link.roster.engines if i not in self._link.roster.silent]
        if not (choices := [index for index in serving if wanted in (None, index)]):
            raise LostError("no engine is serving")
        return self._affinity.choose(choices, blocks)

    async def _run(
        self, index: int, images: RequestImages, generation: Generation, request: RequestContext
    ) -> AsyncGenerator[Any, None]:
        pickled, age_s = cloudpickle.dumps(generation), time.monotonic() - request.began_s
        engine = self._channel(index)
        outputs = engine.stream(
            Engine.generate, pickled, self._width, images.new, age_s, nbytes=len(pickled)
        )
        if generation.keys:
            outputs = Supply(images, engine, request.trace).outputs(outputs)
        self._affinity.load[index] += 1
        try:
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    yield output
        finally:
            self._affinity.load[index] -= 1

    async def abort(self, request_ids: Sequence[str] | None) -> int:
        """End these requests, or all, whichever front end has them. Returns how many ran."""
        return sum(await self._on_all(lambda engine: engine.call(Engine.abort, request_ids)))

    async def reset(self, cache: EngineCache, *flags: bool) -> bool:
        """Whether every engine has cleared this cache."""
        return all(await self._on_all(lambda engine: engine.call(Engine.reset, cache, flags)))

    async def reset_all(self) -> None:
        await self._on_all(lambda engine: engine.call(Engine.reset_all))

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    async def _on_all(self, ask: Callable[[Channel], Awaitable[T]]) -> list[T]:
        """Waits until each engine has answered or is dead, as a silent one may serve again."""
        link = self._link

        async def one(index: int) -> list[T]:
            if index not in link.roster.engines:  # its replacement starts with nothing
                return []
            try:
                return [await ask(self._channel(index))]
            except UnavailableError as error:
                raise LostError(str(error)) from None

        await link.sync()
        asked = (link.persist(partial(one, i), f"engine {i}") for i in link.roster.engines)
        answers = await gather_or_cancel(asked)
        return [answer for each in answers for answer in each]

    def _channel(self, index: int) -> Channel:
        if (engine := self._link.roster.engines.get(index)) is None:
            raise LostError("the engine has stopped serving")
        if index not in self._channels or self._channels[index].actor != engine:
            self._channels[index] = Channel(engine, "engine")
        return self._channels[index]
