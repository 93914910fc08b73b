"""One process's access to a pool. `Pool` and the HTTP server are both thin layers over it."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from ray.actor import ActorHandle

from raypool.errors import BadRequestError, UnsupportedError
from raypool.frontend.context import RequestContext, current_request, new_request
from raypool.frontend.engines import Engines
from raypool.frontend.forecasts import Forecasts
from raypool.frontend.media import RequestMedia
from raypool.frontend.path import RequestPath
from raypool.frontend.pool_client import PoolClient
from raypool.frontend.reader import MediaReader
from raypool.frontend.response_room import ResponseRoom
from raypool.frontend.training import TrainerClient
from raypool.frontend.vllm.chunks import ChunkedPrompt, Sampling, generated
from raypool.frontend.vllm.layer import ChatAnswer, OpenAILayer
from raypool.frontend.vllm.messages import TAKES_NO_DOCUMENTS, embeddings_source
from raypool.frontend.vllm.pooling.calls import PoolingCalls
from raypool.media.rows import to_tensor
from raypool.protocol.media import Encoded, Kind, Part, PromptMedia
from raypool.protocol.pool import PoolSnapshot
from raypool.protocol.status import PoolStatus
from raypool.results import EncodedImage, Generated, Rendered
from raypool.router.router import Router
from raypool.runtime.calls import call, fetch, gather_or_cancel
from raypool.supervisor.actor import Supervisor
from raypool.vllm_compat.names import Flag
from raypool.vllm_compat.routes import GENERATE_TASKS


class Frontend:
    """Serves requests from a running pool: chat, generate, render, encode and status.

    A pool may have any number of front ends. Each belongs to the event loop that connected it.
    """

    def __init__(self, pool: PoolClient, snapshot: PoolSnapshot, openai: OpenAILayer) -> None:
        self.config = snapshot.info.resolved.config
        self.pool, self.openai, self._prompts = pool, openai, openai.prompts
        self.pooling = PoolingCalls(openai, self.refresh_adapters)
        tower_ranks = snapshot.info.engine.tower_ranks if snapshot.info.engine else 0
        self.engines = Engines(pool, snapshot.engines, snapshot.info.encoder.width, tower_ranks)
        self._reader = MediaReader(snapshot.info, pool)
        self._room = ResponseRoom(self.config.server.max_response_size)
        self._row_bytes = snapshot.info.encoder.width * snapshot.info.resolved.value_bytes
        room = None if pool.waits else self._room  # a `Pool` has no limit on its results
        self._path = RequestPath(pool, self._reader, self._prompts, self.engines, room)

    @classmethod
    async def connect(cls, supervisor: ActorHandle, waits: bool = False) -> Self:
        """With `waits`, a request waits out an overload instead of being refused."""
        snapshot: PoolSnapshot = await call(supervisor.snapshot.remote(), "supervisor")
        openai = await asyncio.to_thread(OpenAILayer, snapshot.info)
        pool = PoolClient(
            supervisor, snapshot.roster, snapshot.info.resolved.config.recovery, waits
        )
        frontend = cls(pool, snapshot, openai)
        await openai.connect(frontend._path, pool, frontend.trainer)
        return frontend

    def trainer(self, engine: int | None = None) -> TrainerClient:
        return TrainerClient(
            self.pool, self.engines, self._prompts, self.openai.is_base_model, engine
        )

    async def refresh_adapters(self, model: object) -> None:
        """Refresh the adapters if `model` is unknown, as another front end may have loaded it."""
        if model and self.config.engine.args.get(Flag.ENABLE_LORA) and not self.openai.knows(model):
            await self.pool.sync()

    async def chat(self, messages: Any, params: Mapping[str, Any]) -> ChatAnswer:
        if (params := _with_extra_body(params)).get("stream"):
            raise BadRequestError("chat returns whole answers; call a `Client`'s stream instead")
        await self.refresh_adapters(params.get("model"))
        with new_request() as request:
            answer = await self.openai.chat(messages, request.take_own_params(params))
        answer.trace = request.trace
        return answer

    async def stream(self, messages: Any, params: Mapping[str, Any]) -> AsyncGenerator[str, None]:
        """Yield the chunks of a streamed chat, each as JSON."""
        params = _with_extra_body(params) | {"stream": True}
        await self.refresh_adapters(params.get("model"))
        with new_request() as request:
            params = request.take_own_params(params)
            async with aclosing(self.openai.stream(messages, params)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def render(self, chunks: Any) -> Rendered:
        chunked = ChunkedPrompt(self._prompts, chunks)
        with new_request() as request:
            request.need, request.purpose = "pixels", "describe"
            prompt = await self._path.render(chunked.media, chunked.fill)
            items = await self._path.processed()
        return await self._prompts.off_loop(chunked.rendered, prompt, items)

    async def generate(self, chunks: Any, params: Mapping[str, Any]) -> Generated:
        self._prompts.require_engine()
        self.openai.require_task("generate", GENERATE_TASKS)
        chunked, sampling = ChunkedPrompt(self._prompts, chunks), Sampling(params)
        await self.refresh_adapters(sampling.model)
        adapter = await self.openai.adapter(sampling.model)
        with new_request() as request:
            request.note_priority(params.get("priority"))
            media = replace(chunked.media, max_tokens=self.openai.info.max_model_len)
            prompt = await self._path.render(media, chunked.fill)
            generation = sampling.generation(prompt, adapter)
            async with aclosing(self._path.generate(generation)) as outputs:
                *_, final = [output async for output in outputs]
        return generated(prompt, final, request.trace)

    async def encode(
        self, sources: Mapping[Kind, Sequence[Any]], with_rows: bool
    ) -> list[EncodedImage]:
        if self.config.encoder.replicas == 0:
            raise UnsupportedError("this pool cannot encode, as encoder.replicas is 0")
        parts = [
            Part(source, is_document=True) if kind == "document" else Part(source, None, kind)
            for kind, each in sources.items()
            for source in each
        ]
        self._prompts.check_served(parts)
        if self.openai.info.encoder.embeddings_width:
            if sources.get("document"):
                raise BadRequestError(TAKES_NO_DOCUMENTS)
            parts = [
                Part(embeddings_source(p.source, "image_embeds", i)) for i, p in enumerate(parts)
            ]
        keep = _own_copy if with_rows else _nothing
        given = current_request(None)  # a call from a `Pool` has no context yet
        with nullcontext(given) if given else new_request() as request:
            async with self.pool.limited():
                media = await self._reader.read(PromptMedia(parts, is_one_prompt=False), request)
                if with_rows and not self.pool.waits:
                    await self._prepare_to_send_rows(media, request)
                else:
                    await media.prepare("rows", "encode", math.inf)
                async with aclosing(media):
                    await media.start(skips_seen=False)
                    copies = await gather_or_cancel(media.use(key, keep) for key in media.layouts)
        results, origins = {}, await media.sources_for_sender()
        for (key, layout), source, copy in zip(media.layouts.items(), origins, copies, strict=True):
            described = await self._prompts.off_loop(self._prompts.spans.describe, layout)
            results[key] = EncodedImage(key, described, source, *copy)
        return [results[key] for key in media.keys]

    async def _prepare_to_send_rows(self, media: RequestMedia, request: RequestContext) -> None:
        room, row_bytes = self._room, self._row_bytes
        forecasts = Forecasts(self.pool, self._prompts)
        layouts = await room.unless_too_large(
            media.prepare("rows", "encode", room.max_bytes / row_bytes, room.refusal, forecasts),
            (row_bytes * cost async for cost in forecasts.costs()),
        )
        nbytes = row_bytes * sum(layout.cost for _, layout in layouts)
        await room.take(nbytes, request.cleanup, media.held.drop_pixels)

    async def reset_cache(self) -> int:
        entries = await self.pool.ask_router(Router.reset_cache)
        await self.engines.reset_all()
        return entries

    async def stats(self) -> PoolStatus:
        await self.pool.sync()
        return await self.pool.ask(Supervisor.stats)

    async def unhealthy_reason(self) -> str | None:
        cause = await self.pool.ask(Supervisor.unhealthy_reason)
        await self.pool.sync()  # so that what /health says holds for this front end's requests
        return cause

    async def metrics(self) -> bytes:
        await self.pool.sync()
        return await self.pool.ask(Supervisor.metrics)

    async def load(self) -> int:
        await self.pool.sync()
        return await self.pool.ask(Supervisor.load)

    async def close(self) -> None:
        self.pool.close()
        self.engines.close()
        self._prompts.close()


def _with_extra_body(params: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `extra_body` win, as in OpenAI's client."""
    if not isinstance(extra := params.get("extra_body") or {}, Mapping):
        raise BadRequestError("extra_body must be a mapping", param="extra_body")
    return {name: value for name, value in params.items() if name != "extra_body"} | {**extra}


async def _own_copy(image: Encoded) -> tuple[torch.Tensor | None, str | None]:
    """Copy an item's embeddings out of the object store, whose memory is read-only."""
    pieces = await fetch(asyncio.gather(*image.rows))
    return await asyncio.to_thread(torch.cat, [*map(to_tensor, pieces)]), image.tower or None


async def _nothing(image: Encoded) -> tuple[torch.Tensor | None, str | None]:
    return None, image.tower or None
