"""Holds a vLLM engine."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raypool.rpc.actor import Actor
from raypool.rpc.relay import Ending, Outbox, Ticket
from raypool.types import EngineInfo, Generation, Key, Resolved, Rows

if TYPE_CHECKING:
    from raypool.vllm_ext.engine.llm import Llm


class Engine(Actor):
    _llm: "Llm | None" = None
    _served = _running = 0

    def __init__(self) -> None:
        super().__init__()
        self._outbox = Outbox()

    async def start(self, resolved: Resolved, free_gpu_share: float) -> EngineInfo:
        def load() -> "Llm":
            from raypool.vllm_ext.engine.llm import Llm

            return Llm(resolved, free_gpu_share)

        self._llm = await self._on_thread(load)
        self._info = await self._llm.describe()
        return self._info

    async def generate(
        self, ticket: Ticket, generation: Generation, keys: Sequence[Key], *rows: Rows
    ) -> Ending:
        """The rows are passed as refs, which Ray brings to this node before the call begins."""
        assert self._llm is not None
        self._served += 1
        self._running += 1
        try:
            pieces: dict[Key, list[Rows]] = {}
            for key, piece in zip(keys, rows, strict=True):
                pieces.setdefault(key, []).append(piece)
            return await self._outbox.post(ticket, self._llm.generate(generation, pieces))
        finally:
            self._running -= 1

    async def take(self, inbox: str) -> dict[Ticket, list[Any]]:
        return await self._outbox.take(inbox)

    async def reset_cache(self) -> None:
        assert self._llm is not None
        await asyncio.shield(self._llm.reset_cache())  # or it might stay paused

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
