"""vLLM's OpenAI layer, cut at the point where a prompt is rendered but not yet generated."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self, TypeAlias

from starlette.datastructures import State
from starlette.requests import Request
from vllm.config import VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
)
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine.input_processor import InputProcessor

from raypool.engine.args import frontend_config, serve_args
from raypool.engine.errors import from_response, translated
from raypool.engine.messages import has_parts, take_images
from raypool.engine.renderer import layout_renderer, showing
from raypool.errors import BadRequestError, RaypoolError
from raypool.media.sources import ImageSource
from raypool.types import Generation, Key, Layout, PoolInfo

Completion: TypeAlias = ChatCompletionResponse
Events: TypeAlias = AsyncGenerator[str, None]
"""Server-sent events."""
Generate: TypeAlias = Callable[[Generation], AsyncGenerator[RequestOutput, None]]


@dataclass
class _Client:
    """The part of vLLM's `EngineClient` that its OpenAI layer uses."""

    vllm_config: VllmConfig
    info: PoolInfo
    forward: Generate | None = None
    failure: RaypoolError | None = None
    errored = False

    def __post_init__(self) -> None:
        self.model_config = self.vllm_config.model_config
        self.renderer = layout_renderer(self.vllm_config, self.info)
        self.input_processor = InputProcessor(self.vllm_config, self.renderer)

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """Each engine applies its own limits, and `respond` waits for its word."""

    async def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        assert self.forward is not None
        outputs = self.forward(
            Generation(request_id, prompt, params, options, self.info.encoder.width)
        )
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    yield output
        except RaypoolError as error:
            self.failure = error
            if error.status == 400:
                raise VLLMValidationError(str(error)) from error
            raise GracefulHTTPError(str(error), HTTPStatus(error.status)) from error


class ChatLayer:
    def __init__(self, client: _Client, state: State) -> None:
        self._client = client
        self._state = state
        self._encoder_budget = client.info.engine.encoder_budget

    @classmethod
    async def create(cls, info: PoolInfo) -> Self:
        args = serve_args(info.resolved.config)
        args.max_model_len = info.engine.max_model_len
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        client = await asyncio.to_thread(lambda: _Client(frontend_config(args), info))
        args.structured_outputs_config = client.vllm_config.structured_outputs_config
        state = State()
        await init_app_state(client, state, args, ("generate",))
        return cls(client, state)

    def parse(self, body: Mapping[str, Any]) -> tuple[ChatCompletionRequest, list[ImageSource]]:
        """The request without its images, and the images."""
        messages = body.get("messages")
        if not isinstance(messages, list | tuple) or not messages:
            raise BadRequestError("messages must be a non-empty list", param="messages")
        for name in ("mm_processor_kwargs", "media_io_kwargs"):
            if body.get(name):
                raise BadRequestError(f"{name} cannot be set per request", param=name)
        messages, images = take_images(
            [*messages], bool(self._client.info.encoder.embeddings_width)
        )
        limit = self._client.info.engine.max_images
        if len(images) > limit:
            raise BadRequestError(f"{len(images)} images, but one prompt may have at most {limit}")
        with translated():
            request = ChatCompletionRequest.model_validate({**body, "messages": messages})
        for index, message in enumerate(request.messages):
            if has_parts(message):  # pydantic checks parts only as they are read
                with translated(f"messages.{index}.content"):
                    message["content"] = [*message["content"]]
        return request, images

    async def render(
        self, request: ChatCompletionRequest, images: Sequence[tuple[Key, Layout]]
    ) -> Any:
        """Expand the prompt, and refuse it unless an engine can run it."""
        with translated(), showing(images):
            rendered = await self._state.openai_serving_chat.render_chat_request(request)
            if isinstance(rendered, ErrorResponse):
                raise from_response(rendered)
            _, (prompt,) = rendered
            length = len(prompt["prompt_token_ids"])
            self._client.input_processor._validate_prompt_len(length, "decoder")
        # An engine that takes rows lets through any token of the tokenizer's, as a vision model
        # has some beyond its table. A text model would die on one.
        resolved = self._client.info.resolved
        if (
            not resolved.has_tower
            and (top := max(prompt["prompt_token_ids"])) >= resolved.vocab_size
        ):
            raise BadRequestError(f"Token id {top} is out of vocabulary", param="messages")
        for number, (_, layout) in enumerate(images, 1):
            if layout.cost > self._encoder_budget:  # vLLM's scheduler would never admit it
                raise BadRequestError(
                    f"image {number}: its {layout.cost} rows exceed the engine's encoder budget "
                    f"of {self._encoder_budget}"
                )
        return rendered

    async def respond(
        self, request: ChatCompletionRequest, rendered: Any, forward: Generate, http: Request | None
    ) -> Completion | Events:
        """Resume vLLM's handler after rendering, on copies that belong to this request."""

        async def already_rendered(*_: object) -> Any:
            return rendered

        handler = copy.copy(self._state.openai_serving_chat)
        handler.render_chat_request = already_rendered
        handler.engine_client = client = copy.copy(self._client)
        client.forward = forward
        with translated():
            response = await handler.create_chat_completion(request, http)
        if isinstance(response, ErrorResponse):
            raise from_response(response)
        if not isinstance(response, AsyncGenerator):
            return response
        # vLLM's first event follows the engine's first output. Until then a status can change.
        first = await anext(response)
        if client.failure:
            await response.aclose()
            raise client.failure
        return _resumed(first, response)

    async def models(self) -> dict[str, Any]:
        return (await self._state.openai_serving_models.show_available_models()).model_dump()

    def close(self) -> None:
        self._client.renderer.shutdown()


async def _resumed(first: str, rest: Events) -> Events:
    async with aclosing(rest):
        yield first
        async for event in rest:
            yield event
