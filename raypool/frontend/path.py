"""The path of a request, on every route and from Python.

vLLM's handler calls `render` through its renderer, turns the request's fields into sampling
parameters, and calls `generate` through its engine client.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

from raypool.encoders.vllm.processor.spans import by_modality, modalities_of
from raypool.encoders.vllm.processor.tensors import to_wire, unpack_whole
from raypool.errors import BadRequestError, RaypoolError
from raypool.frontend.context import RequestContext, current_request, timed
from raypool.frontend.engines import Engines
from raypool.frontend.forecasts import Forecasts
from raypool.frontend.look_ahead import Positions
from raypool.frontend.media import RequestMedia
from raypool.frontend.pool_client import PoolClient, waiting_for_room
from raypool.frontend.reader import MediaReader
from raypool.frontend.response_room import ResponseRoom
from raypool.frontend.vllm.prompts import Prompts
from raypool.protocol.engine import Generation
from raypool.protocol.media import Key, Layouts, Modality, Need, PromptMedia

T = TypeVar("T")
Outputs = AsyncGenerator[Any, None]
_HELD_PIXEL_BYTES = 512 << 20
"""vLLM renders all of a request's prompts before it runs any. Past this much, the request drops
its pixels, and those that leave the pool's cache are made again when an engine needs them."""


class RequestPath:
    """Takes a request through its stages: read, prepare, render, encode and generate."""

    def __init__(
        self,
        pool: PoolClient,
        reader: MediaReader,
        prompts: Prompts,
        engines: Engines,
        room: ResponseRoom | None,
    ) -> None:
        self._pool, self._reader, self._prompts, self._engines = pool, reader, prompts, engines
        self._room, self._positions = room, Positions()

    async def admit_whole(self, sent: PromptMedia) -> None:
        """Read the media of all a request's prompts, and have the pool admit all or none of them.

        If each prompt were admitted apart, a request's first prompts could shut out its last.
        """
        request = current_request()
        async with self._pool.limited(request.began_s):
            with timed(request, "read"):
                await self._reader.read_ahead(sent.parts, request)
                if len(sent.parts) == 1:  # which is admitted as it is prepared
                    return
            # An error in a uuid comes again when its prompt is read, and then names that prompt.
            with suppress(BadRequestError):
                media = await self._reader.read(replace(sent, is_one_prompt=False), request)
                await media.check_room()
                request.is_admitted = True

    async def render(self, sent: PromptMedia, fill: Callable[[Layouts], Awaitable[T]]) -> T:
        """Read and prepare a prompt's media. `fill` then builds the prompt from the layouts."""
        request = current_request()
        async with self._pool.limited(request.began_s):
            with timed(request, "read"):
                media = await self._reader.read(sent, request)
            patience = waiting_for_room() if request.is_admitted else nullcontext()
            with timed(request, "prepare"), patience:
                layouts = await self._prepare(media, request, sent.max_tokens or math.inf)
        if request.is_admitted and _pixel_bytes(request) > _HELD_PIXEL_BYTES:
            media.held.drop_pixels()
        request.add_media(media)
        with timed(request, "render"):
            return await fill(layouts)

    async def generate(self, generation: Generation) -> Outputs:
        """Check a rendered prompt, and yield the outputs of the engine that runs it."""
        request = current_request()
        media = await self._media_of(generation, request)
        self._prompts.admit(generation, media.layouts)  # a prompt that fails has queued nothing
        media.look_ahead(self._positions.moved(generation))
        seconds = request.trace.seconds
        asked_s = time.monotonic() - seconds.setdefault("encode", 0)
        outputs = self._engines.generate(media, generation, request)
        async with aclosing(media), aclosing(outputs):
            # After the first output, the engine's stream enforces the deadline by itself.
            async with self._pool.limited(request.began_s):
                output = await anext(outputs, None)
            if output is not None:
                await self._note_first(output, generation, media, request)
            while output is not None:
                # The stage `generate` leaves out the waits for embeddings.
                seconds["generate"] = max(0, time.monotonic() - asked_s - seconds["encode"])
                yield output
                output = await anext(outputs, None)

    async def processed(self) -> list[Any]:
        """The processor's output for each item of the prompt that the request rendered last."""
        if self._need(request := current_request()) != "pixels":
            return []
        media, model = request.media[-1], self._prompts.model_config

        def whole(key: Key, pickles: Sequence[Any]) -> Any:
            metadata = self._prompts.spans.metadata(layout := media.layouts[key])
            return unpack_whole(pickles, metadata, layout.modality, model)

        if self._room and media.keys:
            async with self._pool.limited(request.began_s):
                nbytes = media.held.tensor_bytes(media.keys)
                await self._room.take(nbytes, request.cleanup, media.held.drop_pixels)
        pixels = await media.held.fetch_pixels(media.keys)
        return await asyncio.to_thread(list, map(whole, media.keys, pixels)) if pixels else []

    async def export_tensors(
        self, spans: Mapping[Modality, Sequence[Sequence[int]]]
    ) -> dict[Modality, list[str]]:
        """Return the result of `processed` in vLLM's wire format.

        If a client sends these tensors back with the same spans, the pool recognizes the items that
        they came from.
        """
        if not (items := await self.processed()):
            return {}
        tensors = await asyncio.to_thread(list, map(to_wire, items))
        media = current_request().media[-1]
        layouts = [(key, media.layouts[key]) for key in media.keys]
        if sum(map(len, spans.values())) == len(tensors):
            left = {modality: iter(each) for modality, each in spans.items()}
            own = [next(left[modality]) for modality in modalities_of(layouts)]
            await self._reader.remember_rendered(layouts, tensors, own)
        return by_modality(layouts, tensors)

    async def _prepare(
        self, media: RequestMedia, request: RequestContext, context: float
    ) -> Layouts:
        need = self._need(request)
        if need != "pixels" or self._room is None:
            return await media.prepare(need, request.purpose, context)
        forecasts = Forecasts(self._pool, self._prompts)
        preparing = media.prepare(need, request.purpose, context, forecasts=forecasts)
        return await self._room.unless_too_large(preparing, forecasts.tensor_bytes())

    async def _media_of(self, generation: Generation, request: RequestContext) -> RequestMedia:
        """Find a prompt's media among what this request rendered, so no client's key is trusted."""
        if not (keys := set(generation.keys)):  # a text prompt may bypass vLLM's renderer
            return await self._reader.read(PromptMedia(), request)
        candidates = min((request.media_by_key.get(key, []) for key in keys), key=len)
        covering = [media for media in candidates if keys <= media.layouts.keys()]
        if not covering:
            raise RaypoolError("the prompt was not rendered by this request")
        return min(covering, key=lambda media: len(media.layouts))

    def _need(self, request: RequestContext) -> Need:
        """The request's need. Only the model's own processor has tensors in a format to return."""
        has_tensors = self._prompts.info.resolved.uses_model_processor
        return "rows" if request.need == "pixels" and not has_tensors else request.need

    async def _note_first(
        self, output: Any, generation: Generation, media: RequestMedia, request: RequestContext
    ) -> None:
        decoding_s = 0 if generation.is_pooling else _decoding_s(output)
        waited_s = time.monotonic() - request.began_s - decoding_s
        self._pool.events.observe(waited_s, "stage_seconds", "first_token")
        if not media.is_settled and (generation.is_pooling or not _is_aborted(output)):
            sources = await media.settle(request.reuse)
            request.trace.sources += sources


def _pixel_bytes(request: RequestContext) -> int:
    return sum(media.held.made_bytes for media in request.media)


def _is_aborted(output: Any) -> bool:
    return any(sample.finish_reason == "abort" for sample in output.outputs)


def _decoding_s(output: Any) -> float:
    """The time since the output's first token. An answer that does not stream arrives whole."""
    stats = output.metrics
    return stats.last_token_ts - stats.first_token_ts if stats else 0
