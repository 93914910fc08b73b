"""The one request path. `Pool` and the HTTP server are both shells around it."""

import asyncio
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from ray.actor import ActorHandle

from raypool.actors.base import call, fetch
from raypool.actors.engine_client import EngineClient
from raypool.actors.router_client import RouterClient
from raypool.actors.supervisor import Handles
from raypool.engine.api.calls import Call
from raypool.engine.api.chunks import ChunkedPrompt
from raypool.engine.api.layer import OpenAILayer
from raypool.engine.api.messages import embeddings_source
from raypool.engine.api.renderer import off_loop
from raypool.engine.api.rendering import Render, Tokenize, spans_of
from raypool.engine.tensors import to_wire
from raypool.errors import UnsupportedError
from raypool.intake import Intake
from raypool.media.rows import to_tensor
from raypool.results import EncodedImage, Rendered
from raypool.types import Encoded, Layouts, Prepared, Trace


class Frontend:
    """Any number may serve one pool. Each belongs to the event loop that connected it."""

    def __init__(self, supervisor: ActorHandle, handles: Handles, openai: OpenAILayer) -> None:
        self.config = handles.info.resolved.config
        self.openai = openai
        self._supervisor = supervisor
        self._router = RouterClient(handles.router)
        self._engines = EngineClient(handles.engines)
        self._intake = Intake(handles.info.resolved, self._router)

    @classmethod
    async def connect(cls, supervisor: ActorHandle) -> Self:
        handles: Handles = await call(supervisor.handles.remote(), "supervisor")
        return cls(supervisor, handles, await OpenAILayer.create(handles.info))

    async def generate(self, request: Call, trace: Trace) -> Any:
        """A stream starts with its first token, so every failure before that keeps its status."""
        with _timed(trace, "read"):
            files = await self._intake.read(request.sources)
        with _timed(trace, "prepare"):
            images = await self._router.prepare(files)
        with _timed(trace, "render"):  # the barrier: a request that fails here has queued nothing
            await request.render(_layouts(images))
        with _timed(trace, "encode"):
            encoded = await self._router.encode(images)
            trace.sources = [source for _, source in encoded]
        with _timed(trace, "generate"):
            return await request.respond(partial(self._engines.generate, [i for i, _ in encoded]))

    async def encode(self, sources: Sequence[Any], with_rows: bool) -> list[EncodedImage]:
        if self.config.encoder.replicas == 0:
            raise UnsupportedError("this pool cannot encode, as encoder.replicas is 0")
        if self.openai.info.encoder.embeddings_width:
            sources = [embeddings_source(s, "image_embeds", i) for i, s in enumerate(sources)]
        images = await self._prepare(sources)
        client, results = self.openai.client, {}
        for image, source in await self._router.encode(images):
            layout = await off_loop(client.renderer, client.spans.describe, image.layout)
            rows = None
            if with_rows:  # a copy, as the store's memory is read-only
                rows = await asyncio.to_thread(to_tensor(await fetch(image.rows)).clone)
            results[image.key] = EncodedImage(image.key, layout, source, rows)
        return [results[image.key] for image in images]

    async def tokenize(self, request: Tokenize) -> Any:
        return await request.respond(_layouts(await self._prepare(request.sources)))

    async def render(self, request: Render) -> Any:
        images, items = await self._process(request.sources, request.wants_tensors)
        tensors = await asyncio.to_thread(list, map(to_wire, items))
        rendered = await request.respond(images, tensors)
        if len(spans := spans_of(rendered)) == len(tensors) > 0:
            await self._intake.vouch(images, tensors, spans)
        return rendered

    async def render_chunks(self, prompt: ChunkedPrompt) -> Rendered:
        images, items = await self._process(prompt.sources, with_items=True)
        return await off_loop(self.openai.client.renderer, prompt.render, images, items)

    async def reset_cache(self) -> int:
        entries, _ = await asyncio.gather(self._router.reset_cache(), self._engines.reset_cache())
        return entries

    async def stats(self) -> dict[str, Any]:
        stats = await call(self._supervisor.stats.remote(), "supervisor")
        return {"name": self.config.name, "model": self.config.model, **stats}

    async def _prepare(self, sources: Sequence[Any], pixels: bool = False) -> list[Any]:
        return await self._router.prepare(await self._intake.read(sources), pixels)

    async def _process(self, sources: Sequence[Any], with_items: bool) -> tuple[Layouts, list[Any]]:
        """The layouts, and the processor's outputs. Those of other backends have no set form."""
        with_items = with_items and self.config.encoder.backend == "vllm"
        images = await self._prepare(sources, with_items)
        pickled = [await fetch(image.pixels) for image in images] if with_items else []
        return _layouts(images), await asyncio.to_thread(list, map(pickle.loads, pickled))


def _layouts(images: Sequence[Encoded | Prepared]) -> Layouts:
    return [(image.key, image.layout) for image in images]


@contextmanager
def _timed(trace: Trace, stage: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    trace.seconds[stage] = time.perf_counter() - began
