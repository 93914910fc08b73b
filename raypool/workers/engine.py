"""Holds a vLLM engine."""

import asyncio
import pickle
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray import ObjectRef

from raypool.config import Config
from raypool.rpc.actor import fetch
from raypool.rpc.service import Service
from raypool.types import EngineCache, EngineInfo, Key, Resolved
from raypool.workers.base import Worker

if TYPE_CHECKING:
    from raypool.vllm_ext.engine.llm import Llm


class Engine(Worker, Service):
    _llm: "Llm | None" = None
    _served = _running = 0

    async def import_early(self, config: Config) -> None:
        await self._on_thread(import_module, "raypool.vllm_ext.engine.llm")

    async def start(self, resolved: Resolved, free_gpu_share: float) -> EngineInfo:
        def load() -> "Llm":
            from raypool.vllm_ext.engine.llm import Llm

            return Llm(resolved, free_gpu_share)

        self._llm = await self._on_thread(load)
        self._info = await self._llm.describe()
        return self._info

    async def generate(
        self, generation: bytes, rows: Mapping[Key, Sequence[ObjectRef]], width: int, age_s: float
    ) -> AsyncGenerator[Any, None]:
        """The outputs of a `Generation`. It is unpickled here, so that a bad one fails alone."""
        assert self._llm is not None
        began_s = time.monotonic() - age_s
        self._served += 1
        self._running += 1
        try:
            refs = [ref for pieces in rows.values() for ref in pieces]
            fetched = iter(await fetch(asyncio.gather(*refs)))
            pieces = {key: [next(fetched) for _ in its_refs] for key, its_refs in rows.items()}
            outputs = self._llm.generate(pickle.loads(generation), pieces, width, began_s)
            async with aclosing(outputs):
                async for output in outputs:
                    yield output
        finally:
            self._running -= 1

    async def abort(self, request_ids: Sequence[str] | None) -> int:
        assert self._llm is not None
        return await self._llm.abort(request_ids)

    async def reset(self, cache: EngineCache, flags: Sequence[bool]) -> bool:
        assert self._llm is not None
        return await self._llm.reset(cache, *flags)

    async def reset_all(self) -> None:
        assert self._llm is not None
        await asyncio.shield(self._llm.reset_all())  # or it might stay paused

    async def status(self) -> dict[str, Any]:
        assert self._llm is not None
        return {
            "state": "ready" if self._llm.alive else "dead",
            "busy_s": round(self._llm.unanswered_s(), 1),
            "requests": self._served,
            "running": self._running,
            "tokens": self._llm.counter("vllm:generation_tokens"),
            "preemptions": self._llm.counter("vllm:num_preemptions"),
            "weight_bytes": self._info.weight_bytes,
        }

    async def metrics(self) -> list[Any]:
        assert self._llm is not None
        return self._llm.metrics()

    async def close(self) -> None:
        if self._llm is not None:
            await self._on_thread(self._llm.close)
