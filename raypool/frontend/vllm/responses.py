"""How /v1/responses tells of a failed generation.

In stock vLLM a dead engine takes the server with it, so the handler expects none: its stream would
break off, and a background response would stay queued for ever.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

from raypool.vllm_compat.errors import PoolError

Events = AsyncGenerator[Any, None]


class PoolResponses(OpenAIServingResponses):
    async def responses_full_generator(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().responses_full_generator(*args, **kwargs)
        except PoolError as error:  # vLLM marks a stored response failed if this returns an error
            return self.create_error_response(error)

    async def responses_stream_generator(self, request: Any, *args: Any, **kwargs: Any) -> Events:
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

    async def responses_background_stream_generator(self, *args: Any, **kwargs: Any) -> Events:
        async with aclosing(super().responses_background_stream_generator(*args, **kwargs)) as own:
            async for event in own:
                yield event
                if event.type == "error":
                    return
