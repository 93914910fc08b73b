"""Adapts vLLM's handlers for /v1/models and /v1/responses, which assume a single engine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.lora.request import LoRARequest

from raypool.frontend.pool_client import PoolClient
from raypool.vllm_compat import private
from raypool.vllm_compat.args import lora_request
from raypool.vllm_compat.errors import PoolError

EventStream = AsyncGenerator[Any, None]


class PoolModels(OpenAIServingModels):
    """vLLM's list of models, with the pool's adapters in place of one process's own."""

    _pool: PoolClient

    @classmethod
    def install(cls, models: OpenAIServingModels, pool: PoolClient) -> None:
        private.extend(models, cls)._pool = pool

    @property
    def lora_requests(self) -> dict[str, LoRARequest]:
        return {adapter.name: lora_request(adapter) for adapter in self._pool.roster.adapters}

    async def show_available_models(self) -> Any:
        await self._pool.sync()
        return await super().show_available_models()

    async def load_lora_adapter(self, request: Any, base_model_name: str | None = None) -> str:
        await self.engine_client.load_lora_adapter(
            request.lora_name, request.lora_path, request.load_inplace, request.is_3d_lora_weight
        )
        return f"Success: LoRA adapter '{request.lora_name}' added successfully."

    async def unload_lora_adapter(self, request: Any) -> str:
        await self.engine_client.unload_lora_adapter(request.lora_name)
        return f"Success: LoRA adapter '{request.lora_name}' removed successfully."


class PoolResponses(OpenAIServingResponses):
    """vLLM's handler for /v1/responses, extended to tell a client that its generation failed.

    In stock vLLM a dead engine takes the server with it, so the handler expects no such failure.
    Its stream would break off, and a background response would stay queued for ever.
    """

    async def responses_full_generator(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().responses_full_generator(*args, **kwargs)
        except PoolError as error:  # vLLM marks a stored response failed if this returns an error
            return self.create_error_response(error)

    async def responses_stream_generator(
        self, request: Any, *args: Any, **kwargs: Any
    ) -> EventStream:
        sent = 0
        try:
            async with aclosing(
                super().responses_stream_generator(request, *args, **kwargs)
            ) as own:
                async for event in own:
                    sent += 1
                    yield event
        except PoolError as failure:
            if stored := self.response_store.get(request.request_id):
                stored.status = "failed"
            error = failure.error
            yield ResponseErrorEvent(
                type="error",
                code=str(error.status),
                message=str(error),
                param=error.param,
                sequence_number=sent,
            )

    async def responses_background_stream_generator(self, *args: Any, **kwargs: Any) -> EventStream:
        async with aclosing(super().responses_background_stream_generator(*args, **kwargs)) as own:
            async for event in own:
                yield event
                if event.type == "error":
                    return
