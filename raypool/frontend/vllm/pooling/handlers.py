"""Connects vLLM's handlers for pooling models to the pool."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import State
from vllm.entrypoints.pooling.base.serving import PoolingBaseServing
from vllm.entrypoints.pooling.scoring.protocol import RerankRequest

from raypool.frontend.context import current_request, reported
from raypool.frontend.path import RequestPath
from raypool.frontend.vllm.messages import name_media, take_media, with_pages
from raypool.frontend.vllm.on_path import OnPath
from raypool.frontend.vllm.pooling.bodies import DOCUMENT_FIELDS, QUERY_FIELDS
from raypool.frontend.vllm.pooling.inputs import PoolInputs, expand_named, naming_prompt
from raypool.frontend.vllm.prompts import Prompts
from raypool.protocol.media import Layouts, PromptMedia
from raypool.runtime.calls import gather_or_cancel
from raypool.vllm_compat import private


def install_pooling(state: State, prompts: Prompts, path: RequestPath) -> None:
    """Extend each pooling handler that vLLM has built for the model's task."""
    private.replace_blocking_media_processing(prompts.renderer, partial(expand_named, prompts))
    PoolVectors.install(state.serving_pooling, prompts, path)
    processors = [*state.serving_pooling.io_processors.values()]
    for kind, handler in (
        (PoolVectors, state.serving_embedding),
        (PoolVectors, state.serving_token_embedding),
        (PoolVectors, state.serving_classification),
        (PoolScores, state.serving_scores),
    ):
        if handler is not None:
            kind.install(handler, prompts, path)
            processors.append(handler.io_processor)
    for processor in processors:
        PoolInputs.install(processor, prompts)


class PoolVectors(PoolingBaseServing, OnPath):
    """One of vLLM's pooling handlers, extended to have the pool admit all its prompts at once."""

    async def __call__(self, request: Any, raw_request: Request | None = None) -> Response:
        options = request.mm_processor_kwargs, request.media_io_kwargs
        self.renderer.validate_request_mm_kwargs(
            mm_processor_kwargs=options[0], media_io_kwargs=options[1]
        )
        if parts := [*current_request().held.values()]:
            with reported():
                self._prompts.check_served(parts)
                sent = PromptMedia(parts, self._prompts.options(*options), request.cache_salt)
                await self._path.admit_whole(sent)
        return await super().__call__(await self._prepared(request), raw_request)

    async def _prepared(self, request: Any) -> Any:
        """The request for vLLM's handler. A conversation's media are prepared as it is rendered."""
        return request


class PoolScores(PoolVectors):
    """vLLM's handler for scoring and reranking, which builds its prompts without the renderer."""

    async def __call__(self, request: Any, raw_request: Request | None = None) -> Response:
        if not isinstance(request, RerankRequest) or request.return_documents is False:
            return await super().__call__(request, raw_request)
        # vLLM would repeat the documents as the pool has rewritten them.
        without = request.model_copy(update={"return_documents": False})
        body = json.loads(bytes((await super().__call__(without, raw_request)).body))
        sent = current_request().documents
        for result in body["results"]:
            result["document"] = _repeated(sent[result["index"]] if type(sent) is list else sent)
        return JSONResponse(body)

    async def _prepared(self, request: Any) -> Any:
        """Prepare each prompt's media, and put their keys in their place."""
        checked = self.io_processor.valid_inputs_online(request)
        if self.io_processor_name == "cross-encoder":
            queries, documents = await self._prepare_pairs(request, checked.data_1, checked.data_2)
        else:
            queries = await self._prepare_each(request, "query", checked.data_1)
            documents = await self._prepare_each(request, "document", checked.data_2)
        fields = type(request).model_fields
        changes = {name: queries for name in QUERY_FIELDS if name in fields}
        changes |= {name: documents for name in DOCUMENT_FIELDS if name in fields}
        arguments = self._prompts.markers.escape(request.chat_template_kwargs)
        return request.model_copy(update=changes | {"chat_template_kwargs": arguments})

    async def _prepare_pairs(
        self, request: Any, queries: Sequence[Any], documents: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """For a model that reads a query and a document as one prompt. One query serves for all."""
        pairs = await gather_or_cancel(
            self._prepare_prompt(request, f"document {number}", pair)
            for number, pair in enumerate(zip(cycle(queries), documents), 1)
        )
        return [query for query, _ in pairs[: len(queries)]], [document for _, document in pairs]

    async def _prepare_each(self, request: Any, word: str, contents: Sequence[Any]) -> list[Any]:
        """For a model that reads each query and each document as a prompt of its own."""
        prompts = await gather_or_cancel(
            self._prepare_prompt(request, f"{word} {number}", [content])
            for number, content in enumerate(contents, 1)
        )
        return [content for (content,) in prompts]

    async def _prepare_prompt(self, request: Any, name: str, contents: Sequence[Any]) -> list[Any]:
        """Return the queries and documents of one prompt, as vLLM's request classes hold them."""
        escape = self._prompts.markers.escape
        if all(isinstance(content, str) for content in contents):
            return [*map(escape, contents)]
        messages = [{"content": content} for content in contents]
        stubbed, parts = take_media(messages, held=current_request().held)

        async def named(layouts: Layouts) -> list[Any]:
            paged = escape(with_pages(stubbed, parts.values(), layouts))
            return name_media(paged, [key for key, _ in layouts])

        with naming_prompt(name):
            options = request.mm_processor_kwargs, request.media_io_kwargs, request.cache_salt
            media = self._prompts.media(parts.values(), *options, self.model_config.max_model_len)
            filled = await self._path.render(media, named)
        return [m["content"] if isinstance(m["content"], str) else m for m in filled]


def _repeated(document: Any) -> dict[str, Any]:
    if isinstance(document, str):
        return {"text": document, "multi_modal": None}
    return {"text": None, "multi_modal": document["content"]}
