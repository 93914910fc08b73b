"""The routes that need no engine and no tower: render, derender, tokenize and detokenize."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.scale_out.token_in_token_out import protocol as wire
from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)

from raypool.types import Layouts
from raypool.vllm_ext.errors import checked
from raypool.vllm_ext.openai.layer import OpenAILayer
from raypool.vllm_ext.openai.renderer import showing

Body = Mapping[str, Any]


class Render:
    def __init__(self, layer: OpenAILayer, body: Body, http: Request | None) -> None:
        self._layer, self._http = layer, http
        self._request, self.sources = layer.parse_chat(ChatCompletionRequest, body)
        self.wants_tensors: bool = self._request.mm_payload == "tensors"

    async def respond(self, images: Layouts, tensors: list[str]) -> Any:
        handler = self._layer.state.serving_render
        with showing(images):
            rendered = await checked(handler.render_chat_request(self._request, self._http))
        if rendered.features is not None:  # vLLM has seen only the layouts
            rendered.features.kwargs_data = {"image": tensors} if tensors else None
        return rendered


def spans_of(rendered: Any) -> list[list[int]]:
    places = rendered.features.mm_placeholders["image"] if rendered.features else ()
    return [rendered.token_ids[at.offset : at.offset + at.length] for at in places]


class Tokenize:
    def __init__(self, layer: OpenAILayer, body: Body, http: Request | None) -> None:
        self._layer, self._http = layer, http
        if "messages" in body:
            self._request, self.sources = layer.parse_chat(TokenizeChatRequest, body)
        else:
            self._request, self.sources = layer.parse(TokenizeCompletionRequest, body), []

    async def respond(self, images: Layouts) -> Any:
        handler = self._layer.state.serving_tokenization
        with showing(images):
            return await checked(handler.create_tokenize(self._request, self._http))


async def detokenize(layer: OpenAILayer, body: Body, http: Request) -> Any:
    request = layer.parse(DetokenizeRequest, body)
    return await checked(layer.state.serving_tokenization.create_detokenize(request, http))


async def render_completion(layer: OpenAILayer, body: Body, http: Request) -> Any:
    request = layer.parse(CompletionRequest, body)
    return await checked(layer.state.serving_render.render_completion_request(request, http))


async def derender_chat(layer: OpenAILayer, body: Body, http: Request) -> Any:
    handler = layer.state.serving_derender
    if not body.get("stream"):
        request = layer.parse(wire.DerenderChatRequest, body)
        return await checked(handler.derender_chat_response(request))
    request = layer.parse(wire.DerenderChatStreamRequest, body)
    chunk, state = await checked(handler.derender_chat_stream_response(request))
    return wire.DerenderChatStreamResponse(chunk=chunk, stream_state=state)


async def derender_completion(layer: OpenAILayer, body: Body, http: Request) -> Any:
    handler = layer.state.serving_derender
    if not body.get("stream"):
        request = layer.parse(wire.DerenderCompletionRequest, body)
        return await checked(handler.derender_completion_response(request))
    request = layer.parse(wire.DerenderCompletionStreamRequest, body)
    chunk, state = await checked(handler.derender_completion_stream_response(request))
    return wire.DerenderCompletionStreamResponse(chunk=chunk, stream_state=state)
