"""The one request path. `Pool` and the HTTP server are both shells around it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from typing import Any, Self

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from starlette.requests import Request

from raypool.actors.base import call, gather_or_cancel, unwrap
from raypool.actors.router_client import RouterClient
from raypool.actors.supervisor import Handles
from raypool.core.keys import image_key
from raypool.engine.chat import ChatLayer, Completion, Events
from raypool.errors import RaypoolError, about_image
from raypool.media.sources import ImageSource, read
from raypool.types import Encoded, Generation, Key, Trace


class Frontend:
    """Any number may serve one pool. Each belongs to the event loop that connected it."""

    def __init__(self, supervisor: ActorHandle, handles: Handles, openai: ChatLayer) -> None:
        self._config, self._fingerprint = (
            handles.info.resolved.config,
            handles.info.resolved.fingerprint,
        )
        self.openai = openai
        self._supervisor = supervisor
        self._router = RouterClient(handles.router)
        self._running = dict.fromkeys(handles.engines, 0)

    @classmethod
    async def connect(cls, supervisor: ActorHandle) -> Self:
        handles: Handles = await call(supervisor.handles.remote(), "supervisor")
        return cls(supervisor, handles, await ChatLayer.create(handles.info))

    async def chat(
        self, body: Mapping[str, Any], trace: Trace, http: Request | None = None
    ) -> Completion | Events:
        """A stream starts with its first token, so every failure before that keeps its status."""
        request, sources = self.openai.parse(body)
        with _timed(trace, "read"):
            files = await gather_or_cancel(starmap(self._read, enumerate(sources)))
        with _timed(trace, "prepare"):
            images = await self._router.prepare(files)
        with _timed(trace, "render"):  # the barrier: a request that fails here has queued nothing
            prompt = await self.openai.render(request, [(i.key, i.layout) for i in images])
        with _timed(trace, "encode"):
            encoded = await self._router.encode(images)
            trace.sources = [source for _, source in encoded]
        with _timed(trace, "generate"):
            generate = partial(self._generate, [image for image, _ in encoded])
            return await self.openai.respond(request, prompt, generate, http)

    async def stats(self) -> dict[str, Any]:
        stats = await call(self._supervisor.stats.remote(), "supervisor")
        return {"name": self._config.name, "model": self._config.model, **stats}

    async def _read(self, index: int, source: ImageSource) -> tuple[Key, bytes]:
        try:
            file = await read(source, self._config.media)
        except RaypoolError as error:
            raise about_image(index, error) from None
        return await asyncio.to_thread(image_key, self._fingerprint, file), file

    async def _generate(
        self, images: Sequence[Encoded], generation: Generation
    ) -> AsyncGenerator[Any, None]:
        engine = min(self._running, key=self._running.__getitem__)
        keys, rows = [image.key for image in images], [image.rows for image in images]
        outputs = engine.generate.remote(generation, keys, *rows)
        self._running[engine] = self._running.pop(engine) + 1  # now last, so ties take turns
        try:
            async for output in outputs:
                yield await output
        except RayError as error:
            raise unwrap(error, "engine") from None
        except BaseException:  # the client has gone
            ray.cancel(outputs)
            raise
        finally:
            self._running[engine] -= 1


@contextmanager
def _timed(trace: Trace, stage: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    trace.seconds[stage] = time.perf_counter() - began
