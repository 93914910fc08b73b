"""The one request path. `Pool` and the HTTP server are both shells around it."""

import asyncio
import pickle
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, Self

from ray.actor import ActorHandle

from raypool.control.supervisor import Handles
from raypool.errors import DeadlineError, UnsupportedError
from raypool.frontend.engines import EngineClient
from raypool.frontend.images import RequestImages
from raypool.frontend.intake import Intake
from raypool.frontend.link import Link
from raypool.media.rows import joined_rows, to_tensor
from raypool.results import EncodedImage, Rendered
from raypool.rpc.actor import call
from raypool.types import Generation, Layouts, Rows, Trace
from raypool.vllm_ext.openai.calls import Call
from raypool.vllm_ext.openai.chunks import ChunkedPrompt
from raypool.vllm_ext.openai.client import decoding_s
from raypool.vllm_ext.openai.layer import OpenAILayer
from raypool.vllm_ext.openai.messages import embeddings_source
from raypool.vllm_ext.openai.renderer import off_loop
from raypool.vllm_ext.openai.rendering import Render, Tokenize, spans_of
from raypool.vllm_ext.processor.pixels import restore
from raypool.vllm_ext.processor.tensors import to_wire
from raypool.vllm_ext.processor.tiles import join


class Frontend:
    """Any number may serve one pool. Each belongs to the event loop that connected it."""

    def __init__(self, link: Link, handles: Handles, openai: OpenAILayer) -> None:
        self.config = handles.info.resolved.config
        self.link, self.openai = link, openai
        self._engines = EngineClient(link, handles.engines)
        self._intake = Intake(handles.info.resolved, link)

    @classmethod
    async def connect(cls, supervisor: ActorHandle, waits: bool = False) -> Self:
        """With `waits`, a request waits out an overload instead of being refused."""
        handles: Handles = await call(supervisor.handles.remote(), "supervisor")
        openai = await OpenAILayer.create(handles.info)
        link = Link(supervisor, handles.roster, handles.info.resolved.config.recovery, waits)
        return cls(link, handles, openai)

    async def generate(self, request: Call, trace: Trace) -> Any:
        """A stream starts with its first token, so every failure before that keeps its status."""
        began = time.monotonic()
        with _timed(trace, "read"):
            images = await self._intake.read(request.sources)
        with _timed(trace, "prepare"):
            layouts = await images.prepare()
        with _timed(trace, "render"):  # the barrier: a request that fails here has queued nothing
            await request.render(layouts)
        with _timed(trace, "encode"):
            trace.sources = await images.encode()
        with _timed(trace, "generate"):
            return await request.respond(partial(self._outputs, images, began))

    async def _outputs(
        self, images: RequestImages, began: float, generation: Generation
    ) -> AsyncGenerator[Any, None]:
        limit_s, is_first = self.config.recovery.request_timeout_s, True
        async with aclosing(self._engines.generate(images, generation)) as outputs:
            while True:
                try:
                    async with asyncio.timeout(began + limit_s - time.monotonic()):
                        output = await anext(outputs, None)
                except TimeoutError:
                    cause = f"not finished within recovery.request_timeout_s ({limit_s:g})"
                    raise DeadlineError(cause) from None
                if output is None:
                    return
                if is_first:
                    is_first, seconds = False, time.monotonic() - began - decoding_s(output)
                    self.link.events.observe(seconds, "stage_seconds", "first_token")
                yield output

    async def encode(self, sources: Sequence[Any], with_rows: bool) -> list[EncodedImage]:
        if self.config.encoder.replicas == 0:
            raise UnsupportedError("this pool cannot encode, as encoder.replicas is 0")
        if self.openai.info.encoder.embeddings_width:
            sources = [embeddings_source(s, "image_embeds", i) for i, s in enumerate(sources)]
        images = await self._intake.read(sources)
        layouts, origins = await images.prepare(), await images.encode()
        stored = await images.rows() if with_rows else {}
        client, results = self.openai.client, {}
        for (key, layout), source in zip(dict(layouts).items(), origins, strict=True):
            described = await off_loop(client.renderer, client.spans.describe, layout)
            rows = await asyncio.to_thread(_own_copy, stored[key]) if with_rows else None
            results[key] = EncodedImage(key, described, source, rows)
        return [results[key] for key, _ in layouts]

    async def tokenize(self, request: Tokenize) -> Any:
        layouts, _ = await self._process(request.sources, with_items=False)
        return await request.respond(layouts)

    async def render(self, request: Render) -> Any:
        layouts, items = await self._process(request.sources, request.wants_tensors)
        tensors = await asyncio.to_thread(list, map(to_wire, items)) if items else []
        rendered = await request.respond(layouts, tensors)
        if len(spans := spans_of(rendered)) == len(tensors) > 0:
            await self._intake.remember_rendered(layouts, tensors, spans)
        return rendered

    async def render_chunks(self, prompt: ChunkedPrompt) -> Rendered:
        layouts, items = await self._process(prompt.sources, with_items=True)
        return await off_loop(self.openai.client.renderer, prompt.render, layouts, items)

    async def _process(self, sources: Sequence[Any], with_items: bool) -> tuple[Layouts, list[Any]]:
        """The layouts, and the processor's outputs. Those of other backends have no set form."""
        with_items = bool(with_items and sources and self.config.encoder.backend == "vllm")
        images = await self._intake.read(sources)
        layouts = await images.prepare(with_items)
        if not with_items:
            return layouts, []
        model, pixels = self.openai.client.model_config, await images.pixels()
        items = (join([restore(pickle.loads(tile)) for tile in tiles], model) for tiles in pixels)
        return layouts, await asyncio.to_thread(list, items)

    async def reset_cache(self) -> int:
        entries = await self.link.persist(lambda: self.link.router.reset_cache(), "the router")
        await self._engines.reset_cache()
        return entries

    async def stats(self) -> dict[str, Any]:
        await self.link.sync()
        return await call(self.link.supervisor.stats.remote(), "supervisor")

    async def metrics(self) -> bytes:
        await self.link.sync()
        return await call(self.link.supervisor.metrics.remote(), "supervisor")

    async def close(self) -> None:
        self.link.close()
        self._engines.close()
        self.openai.close()


def _own_copy(pieces: Sequence[Rows]) -> Any:
    """The store's memory is read-only."""
    return to_tensor(joined_rows(pieces)).clone()


@contextmanager
def _timed(trace: Trace, stage: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    trace.seconds[stage] = time.perf_counter() - began
