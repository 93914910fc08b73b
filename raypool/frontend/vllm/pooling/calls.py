"""What the pooling routes do, without HTTP. `Pool` and `Client` call these."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
from vllm.entrypoints.pooling.embed.protocol import EmbeddingChatRequest, EmbeddingCompletionRequest
from vllm.entrypoints.pooling.pooling.protocol import PoolingChatRequest, PoolingCompletionRequest
from vllm.entrypoints.pooling.scoring.protocol import RerankRequest, ScoreQueriesDocumentsRequest

from raypool.errors import BadRequestError, UnsupportedError, about_prompt, suggestion
from raypool.frontend.context import RequestContext, current_request, new_request
from raypool.frontend.vllm.layer import OpenAILayer
from raypool.results import Pooled, Ranking, Scores
from raypool.runtime.calls import gather_or_cancel
from raypool.vllm_compat.errors import checked, translated
from raypool.vllm_compat.routes import CLASSIFY_TASKS, EMBED_TASKS, ONE_LABEL, SCORE_TASKS

_AS_BYTES = {"encoding_format": "bytes", "embed_dtype": "float32", "endianness": "native"}
_INPUTS_AT_ONCE = 256
"""As many as an engine runs at once by default. The files of the others stay unread."""


class PoolingCalls:
    """Turns calls from Python into requests for vLLM's pooling handlers, and reads the answers."""

    def __init__(
        self, layer: OpenAILayer, refresh_adapters: Callable[[object], Awaitable[None]]
    ) -> None:
        self._layer, self._refresh_adapters = layer, refresh_adapters

    async def embed(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> list[Pooled]:
        self._layer.require_task("embed", EMBED_TASKS)
        return await self._pool_each(inputs, params)

    async def classify(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> list[Pooled]:
        self._layer.require_task("classify", CLASSIFY_TASKS)
        return await self._pool_each(inputs, params)

    async def score(
        self, queries: Sequence[Any], documents: Sequence[Any], params: Mapping[str, Any]
    ) -> Scores:
        own = {"queries": [*map(_scored, queries)], "documents": [*map(_scored, documents)]}
        async with self._request(params) as request:
            body = await self._score(ScoreQueriesDocumentsRequest, own, params)
        scores = [each["score"] for each in body["data"]]
        return Scores(scores, body["usage"]["prompt_tokens"], request.trace)

    async def rerank(
        self, query: Any, documents: Sequence[Any], params: Mapping[str, Any]
    ) -> Ranking:
        own = {"query": _scored(query), "documents": [*map(_scored, documents)]}
        async with self._request(params) as request:
            body = await self._score(RerankRequest, own | {"return_documents": False}, params)
        indices = [each["index"] for each in body["results"]]
        scores = [each["relevance_score"] for each in body["results"]]
        return Ranking(indices, scores, body["usage"]["prompt_tokens"], request.trace)

    async def _pool_each(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> list[Pooled]:
        """Each input is a request of its own, so that the inputs spread over the engines."""
        room = asyncio.Semaphore(_INPUTS_AT_ONCE)

        async def one(number: int, given: Any) -> Pooled:
            try:
                async with room:
                    return await self._pool(given, params)
            except BadRequestError as error:
                raise about_prompt(f"input {number}" if len(inputs) > 1 else None, error) from None

        if any(map(_is_message, inputs)):
            raise BadRequestError("an input is one message; put each conversation in a list")
        return await gather_or_cancel(one(*pair) for pair in enumerate(inputs, 1))

    async def _pool(self, given: Any, params: Mapping[str, Any]) -> Pooled:
        is_text, state = isinstance(given, str), self._layer.state
        own = {"input": given} if is_text else {"messages": _conversation(given)}
        if handler := state.serving_embedding:  # only this one takes `dimensions`
            kind = EmbeddingCompletionRequest if is_text else EmbeddingChatRequest
        else:
            handler = state.serving_pooling
            kind = PoolingCompletionRequest if is_text else PoolingChatRequest
        async with self._request(params) as request:
            response = await checked(handler(self._parsed(kind, own | _AS_BYTES, params)))
        metadata = json.loads(response.headers["metadata"])
        content = bytearray().join([chunk async for chunk in response.body_iterator])
        data = np.frombuffer(content, np.float32).reshape(metadata["data"][0]["shape"])
        return Pooled(data, metadata["usage"]["prompt_tokens"], request.trace)

    async def _score(self, kind: Any, own: dict[str, Any], params: Mapping[str, Any]) -> Any:
        self._layer.require_task("score", SCORE_TASKS)
        if (handler := self._layer.state.serving_scores) is None:
            raise UnsupportedError(f"this pool cannot score: {ONE_LABEL}")
        return json.loads((await checked(handler(self._parsed(kind, own, params)))).body)

    @asynccontextmanager
    async def _request(self, params: Mapping[str, Any]) -> AsyncIterator[RequestContext]:
        await self._refresh_adapters(params.get("model"))
        with new_request() as request:
            yield request

    def _parsed(self, kind: Any, own: dict[str, Any], params: Mapping[str, Any]) -> Any:
        """Build one of vLLM's requests. Refuse unknown parameters, which vLLM would ignore."""
        params = current_request().take_own_params(params)
        known = kind.model_fields.keys() - own.keys()
        for name in params.keys() - known:
            cause = f"{name} is not a parameter of this call{suggestion(name, known)}"
            raise BadRequestError(cause, param=name)
        body = self._layer.hold_content("/pooling", self._layer.screen(params) | own)
        with translated():
            return kind.model_validate(body)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _conversation(given: Any) -> list[Any]:
    """An input that is not plain text, as messages. Content parts become a user's message."""
    if isinstance(given, list | tuple) and any(map(_is_message, given)):
        return [*given]
    return [{"role": "user", "content": _parts(given)}]


def _scored(given: Any) -> Any:
    """A query or a document, as the scoring routes take it."""
    if isinstance(given, str) or (isinstance(given, Mapping) and "content" in given):
        return given
    return {"content": _parts(given)}


def _parts(given: Any) -> list[Any]:
    parts = given if isinstance(given, list | tuple) else [given]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
