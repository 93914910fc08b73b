"""The one request path. `Pool` and the HTTP server are both shells around it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from starlette.requests import Request

from raypool.actors.base import call, unwrap
from raypool.actors.supervisor import Handles
from raypool.core.keys import image_key
from raypool.engine.chat import ChatLayer, Completion, Events
from raypool.errors import RaypoolError, error_for
from raypool.media.sources import ImageSource, read
from raypool.types import Encoded, Generation, Key, Prepared, Trace

T = TypeVar("T")


class Frontend:
    """Any number may serve one pool. Each belongs to the event loop that connected it."""

    def __init__(self, supervisor: ActorHandle, handles: Handles, openai: ChatLayer) -> None:
        self.info = handles.info
        self.openai = openai
        self._supervisor = supervisor
        self._router = handles.router
        self._running = dict.fromkeys(handles.engines, 0)

    @classmethod
    async def connect(cls, supervisor: ActorHandle) -> Self:
        handles: Handles = await call(supervisor.handles.remote(), "supervisor")
        return cls(supervisor, handles, await ChatLayer.create(handles.info))

    async def chat(
        self, body: Mapping[str, Any], trace: Trace, http: Request | None = None
    ) -> Completion | Events:
        """Whatever can fail does so before a stream starts, and so keeps its status."""
        request, sources = self.openai.parse(body)
        with _timed(trace, "read"):
            keys, files = await self._read(sources)
        with _timed(trace, "prepare"):
            images = await self._prepare(keys, files)
        with _timed(trace, "render"):  # the barrier: a request that fails here has queued nothing
            prompt = await self.openai.render(request, [(key, images[key].layout) for key in keys])
        with _timed(trace, "encode"):
            encoded = await self._encode(keys, images, trace)
        with _timed(trace, "generate"):
            return await self.openai.respond(
                request, prompt, partial(self._generate, encoded), http
            )

    async def stats(self) -> dict[str, Any]:
        stats = await call(self._supervisor.stats.remote(), "supervisor")
        return {"name": self.info.config.name, "model": self.info.config.model, **stats}

    async def _read(self, sources: Sequence[ImageSource]) -> tuple[list[Key], dict[Key, bytes]]:
        async def one(number: int, source: ImageSource) -> tuple[Key, bytes]:
            try:
                file = await read(source, self.info.config.media)
            except RaypoolError as error:
                raise _about_image(number, error) from None
            return await asyncio.to_thread(image_key, self.info.fingerprint, file), file

        pairs = await _all(one(number, source) for number, source in enumerate(sources, 1))
        return [key for key, _ in pairs], dict(pairs)

    async def _prepare(
        self, keys: list[Key], files: dict[Key, bytes]
    ) -> dict[Key, Encoded | Prepared]:
        async def one(key: Key, known: Encoded | Prepared | None) -> Encoded | Prepared:
            if known is not None:
                return known
            file = await asyncio.to_thread(ray.put, files[key])
            outcome = await call(self._router.prepare.remote(key, [file]), "router")
            if isinstance(outcome, RaypoolError):
                raise _about_image(keys.index(key) + 1, outcome)
            return outcome

        known = await call(self._router.lookup.remote([*files]), "router") if files else []
        return {image.key: image for image in await _all(map(one, files, known))}

    async def _encode(
        self, keys: list[Key], images: dict[Key, Encoded | Prepared], trace: Trace
    ) -> list[Encoded]:
        encoded = [image for image in images.values() if isinstance(image, Encoded)]
        missing = [image for image in images.values() if isinstance(image, Prepared)]
        outcomes = await call(self._router.encode.remote(missing), "router") if missing else []
        sources = {}
        for image, (outcome, sources[image.key]) in zip(missing, outcomes, strict=True):
            if isinstance(outcome, RaypoolError):
                raise _about_image(keys.index(image.key) + 1, outcome)
            encoded.append(outcome)
        trace.sources = [sources.get(key, "hit") for key in images]
        return encoded

    async def _generate(
        self, images: Sequence[Encoded], generation: Generation
    ) -> AsyncGenerator[Any, None]:
        engine = min(self._running, key=self._running.__getitem__)
        self._running[engine] = self._running.pop(engine) + 1  # now last, so ties take turns
        keys, rows = [image.key for image in images], [image.rows for image in images]
        outputs = engine.generate.remote(generation, keys, *rows)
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


async def _all(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _about_image(number: int, error: RaypoolError) -> RaypoolError:
    return error_for(error.status, f"image {number}: {error}", "messages")


@contextmanager
def _timed(trace: Trace, stage: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    trace.seconds[stage] = time.perf_counter() - began
