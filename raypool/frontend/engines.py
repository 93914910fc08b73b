"""A request's side of the engines: which one, its outputs, and another if that one dies."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from raypool.core.affinity import Affinity, prefix_blocks
from raypool.errors import BadRequestError, LostError, OverloadedError, UnavailableError
from raypool.frontend.images import RequestImages
from raypool.frontend.link import Link
from raypool.rpc.actor import call
from raypool.rpc.relay import Inbox
from raypool.types import Encoded, Generation

logger = logging.getLogger(__name__)


class EngineClient:
    def __init__(self, link: Link, engines: int) -> None:
        self._link = link
        self._affinity = Affinity(engines)
        self._inboxes: dict[int, Inbox] = {}

    async def generate(
        self, images: RequestImages, generation: Generation
    ) -> AsyncGenerator[Any, None]:
        """Unless it streams, a generation has one output, so it can be retried until its end."""
        link, deaths, has_output = self._link, 0, False
        blocks = prefix_blocks(*generation.prefix) if len(self._affinity.load) > 1 else []
        while True:
            index = await link.persist(lambda: self._choose(generation.engine, blocks), "an engine")
            try:
                async with contextlib.aclosing(self._run(index, images.encoded, generation)) as run:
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
                if isinstance(error, LostError):
                    await images.encode_again()

    async def _choose(self, wanted: int | None, blocks: Sequence[int]) -> int:
        if wanted is not None and wanted not in self._affinity.load:
            count = len(self._affinity.load)
            raise BadRequestError(f"data_parallel_rank {wanted} is out of range [0, {count})")
        serving = self._link.roster.engines
        if not (choices := [index for index in serving if wanted in (None, index)]):
            raise LostError("no engine is serving")
        return self._affinity.choose(choices, blocks)

    async def _run(
        self, index: int, images: Sequence[Encoded], generation: Generation
    ) -> AsyncGenerator[Any, None]:
        keys = [image.key for image in images for _ in image.rows]
        rows = [ref for image in images for ref in image.rows]
        engine, inbox = self._link.roster.engines[index], self._inboxes.get(index)
        if inbox is None or inbox.engine != engine:
            self._inboxes[index] = inbox = Inbox(engine)
        outputs = inbox.receive(lambda t: engine.generate.remote(t, generation, keys, *rows))
        self._affinity.load[index] += 1
        try:
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    yield output
        finally:
            self._affinity.load[index] -= 1

    async def reset_cache(self) -> None:
        async def reset(engine: Any) -> None:
            with contextlib.suppress(UnavailableError):  # its replacement starts empty
                await call(engine.reset_cache.remote(), "engine")

        await self._link.sync()
        await asyncio.gather(*map(reset, self._link.roster.engines.values()))

    def close(self) -> None:
        for inbox in self._inboxes.values():
            inbox.close()
