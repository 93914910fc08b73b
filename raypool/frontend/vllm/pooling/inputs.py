"""Builds a pooling request's prompts, with the pool's layouts in place of their media.

vLLM's pooling handlers render on a thread, with methods that would fetch and decode each file.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
from vllm.entrypoints.pooling.types import PoolingEngineInput

from raypool.errors import about_prompt
from raypool.frontend.context import current_request, reported
from raypool.frontend.vllm.prompts import Prompts
from raypool.frontend.vllm.renderer import naming_bad_text, naming_cut
from raypool.protocol.media import Key, Layouts
from raypool.vllm_compat import private
from raypool.vllm_compat.errors import PoolError


class PoolInputs(PoolingIOProcessor):
    """vLLM's IO processor for a pooling task, extended so that it never sees any media."""

    _prompts: Prompts
    _render_text: Callable[[Any, Any], Awaitable[PoolingEngineInput]]

    @classmethod
    def install(cls, processor: PoolingIOProcessor, prompts: Prompts) -> None:
        inputs = private.extend(processor, cls)
        inputs._prompts, inputs._render_text = prompts, processor.render_async
        processor.render_async = inputs._render_one

    def get_request_factory_online(self, ctx: Any) -> Sequence[Any]:
        """Name each conversation of a request that has several, for the sake of its errors."""
        prompts = super().get_request_factory_online(ctx)
        if len(prompts) == 1:
            return prompts
        return [each | {"name": f"input {number}"} for number, each in enumerate(prompts, 1)]

    async def _render_one(self, params: Any, budgets: Any) -> PoolingEngineInput:
        if "conversations" in params:
            return await self._render_conversation(params)
        texts = [params.get(name) for name in ("prompts", "data_1", "data_2")]
        with reported(), naming_bad_text(texts), naming_cut(params["tok_params"]):
            if not current_request().held:
                return await self._render_text(params, budgets)
            # `PoolScores` has prepared the media, and put their keys in their place.
            return await self._prompts.off_loop(copy_context().run, self.render, params)

    async def _render_conversation(self, params: Any) -> PoolingEngineInput:
        if task := asyncio.current_task():  # vLLM leaves it running if another prompt fails
            current_request().cleanup.callback(task.cancel)
        extras = params["prompt_extras"] or {}
        options = {name: extras.get(name) for name in ("mm_processor_kwargs", "media_io_kwargs")}
        with naming_prompt(params.get("name")):
            _, (prompt,) = await self.renderer.render_chat_async(
                [params["conversations"]],
                replace(params["chat_params"], **options),
                params["tok_params"],
                prompt_extras=extras,
            )
        return PoolingEngineInput(
            prompts=prompt,
            params=params["params"],
            lora_requests=params["lora_requests"],
            priorities=params["priorities"],
        )


def expand_named(prompts: Prompts, tokens: list[int], keys: Mapping[str, Sequence[Key]]) -> Any:
    """Expand a prompt's markers, for items that the current request has prepared."""
    prepared = current_request().media_by_key
    layouts: Layouts = [
        (key, prepared[key][0].layouts[key]) for group in keys.values() for key in group
    ]
    return prompts.spans.expand(tokens, layouts)


@contextmanager
def naming_prompt(name: str | None) -> Iterator[None]:
    """Say which of a request's prompts is at fault, as each numbers its own items from 1."""
    request = current_request()
    try:
        with reported():
            yield
    except PoolError as carrier:
        named = about_prompt(name, carrier.error)
        if request.failure is carrier.error:
            request.failure = named
        raise PoolError(named) from None
