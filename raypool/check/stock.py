"""Holds stock vLLM for `raypool check`, where an engine would be."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raypool.config import Config
from raypool.runtime.actor import Actor

if TYPE_CHECKING:
    from raypool.engine.vllm.stock import StockLlm


class Stock(Actor):
    async def chat(self, config: Config, bodies: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
        def load() -> "StockLlm":
            from raypool.engine.vllm.stock import StockLlm

            return StockLlm(config)

        llm = await self._on_thread(load)
        try:
            return await llm.chat(bodies)
        finally:
            await self._on_thread(llm.close)
