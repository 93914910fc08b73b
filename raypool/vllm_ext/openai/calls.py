"""Requests that generate, cut at the point where a prompt is rendered but has no rows yet."""

import copy
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, TypeAlias

from starlette.requests import Request
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
)
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from raypool.errors import RaypoolError, UnsupportedError
from raypool.media.sources import ImageSource
from raypool.types import Cached, Layouts, Tensors
from raypool.vllm_ext.errors import checked
from raypool.vllm_ext.openai.client import Forward
from raypool.vllm_ext.openai.layer import OpenAILayer
from raypool.vllm_ext.openai.renderer import showing

ChatAnswer: TypeAlias = ChatCompletionResponse
Events: TypeAlias = AsyncGenerator[str, None]
"""Server-sent events."""
AnySource: TypeAlias = ImageSource | Tensors | Cached


class Call(ABC):
    sources: Sequence[AnySource] = ()

    def __init__(self, layer: OpenAILayer) -> None:
        if layer.info.engine is None:
            raise UnsupportedError("this pool cannot generate, as engine.replicas is 0")
        self._layer = layer

    @abstractmethod
    async def render(self, images: Layouts) -> None:
        """Build the prompt, and refuse it unless an engine can run it."""

    @abstractmethod
    async def respond(self, forward: Forward) -> Any: ...


class HandledCall(Call):
    """One that a handler of vLLM's answers."""

    _request: Any
    _rendered: Any

    def __init__(self, layer: OpenAILayer, http: Request | None) -> None:
        super().__init__(layer)
        self._http = http

    async def _resume(self, handler: Any, rendering: str, entry: str, forward: Forward) -> Any:
        """Run `entry` with its `rendering` already done, on copies that belong to this request."""

        async def already_rendered(*_: object) -> Any:
            return self._rendered

        handler = copy.copy(handler)
        setattr(handler, rendering, already_rendered)
        handler.engine_client = client = copy.copy(self._layer.client)
        client.forward = forward
        handle: Callable[..., Awaitable[Any]] = getattr(handler, entry)
        try:
            response = await checked(handle(self._request, self._http))
        except RaypoolError as error:
            raise client.failure or error from None  # vLLM's words for it keep only the status
        if not isinstance(response, AsyncGenerator):
            return response
        # vLLM's first event follows the engine's first output. Until then a status can change.
        first = await anext(response)
        if client.failure:
            await response.aclose()
            raise client.failure
        return _resumed(first, response)


class Chat(HandledCall):
    def __init__(self, layer: OpenAILayer, body: Mapping[str, Any], http: Request | None) -> None:
        super().__init__(layer, http)
        self._handler = layer.state.openai_serving_chat
        self._request, self.sources = layer.parse_chat(ChatCompletionRequest, body)

    async def render(self, images: Layouts) -> None:
        with showing(images):
            self._rendered = await checked(self._handler.render_chat_request(self._request))
        _, (prompt,) = self._rendered
        self._layer.admit(prompt, images)

    async def respond(self, forward: Forward) -> Any:
        steps = "render_chat_request", "create_chat_completion"
        return await self._resume(self._handler, *steps, forward)


class Completion(HandledCall):
    def __init__(self, layer: OpenAILayer, body: Mapping[str, Any], http: Request | None) -> None:
        super().__init__(layer, http)
        self._handler = layer.state.openai_serving_completion
        self._request = layer.parse(CompletionRequest, body)

    async def render(self, images: Layouts) -> None:
        self._rendered = await checked(self._handler.render_completion_request(self._request))
        for prompt in self._rendered:
            self._layer.admit(prompt, images)

    async def respond(self, forward: Forward) -> Any:
        steps = "render_completion_request", "create_completion"
        return await self._resume(self._handler, *steps, forward)


async def _resumed(first: str, rest: Events) -> Events:
    async with aclosing(rest):
        yield first
        async for event in rest:
            yield event
