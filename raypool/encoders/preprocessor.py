"""The preprocessor actor."""

import asyncio
import copy
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raypool.encoders.base import EncoderBackend, Packed
from raypool.encoders.model_actor import ModelActor
from raypool.encoders.registry import create_backend
from raypool.errors import BadRequestError, RaypoolError, as_raypool_error
from raypool.media.decode import Media, limit_pillow
from raypool.media.page_process import PageProcess
from raypool.media.pages import page_sizes, request_page
from raypool.protocol.encoder import EncoderInfo, FileReport
from raypool.protocol.keys import tile_key
from raypool.protocol.media import File, Forecast, Key, KeyedFile, Layout, Tensors, entry_bytes
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.status import PreprocessorStatus
from raypool.runtime.actor import BEHIND_TOKENS, stopwatch
from raypool.storage.provenance import StoredFile


class Preprocessor(ModelActor):
    """The Ray actor that turns an item's file into its layout and its pixels."""

    niceness = BEHIND_TOKENS
    _decoded = 0
    _backend: EncoderBackend

    async def start(self, resolved: ResolvedModel) -> EncoderInfo:
        """Create the backend, and report what is known before `build`. Rendering needs no more."""
        self._resolved = resolved
        self._clips_thread = self._new_thread("clips")
        self._forecasts_thread = self._new_thread("forecasts")
        self._backend = backend = await self._on_thread(create_backend, resolved)
        limit_pillow(resolved.config.media.max_image_pixels)
        self._pages = PageProcess()
        return EncoderInfo(
            (), None, None, resolved.width, backend.image_token_id, backend.embeddings_width
        )

    async def prepare(self, images: Sequence[KeyedFile], *files: File) -> tuple[Any, ...]:
        """Preprocess files. Returns a tuple of their reports, then each file's pixels.

        The pixels are separate return values, so the router can pass them on without reading them.
        The files are separate arguments, so that Ray fetches them before the call.
        """
        self._decoded += sum(not isinstance(file, Tensors) for file in files)
        # A clip comes alone and may take minutes, so clips have their own thread.
        thread = self._thread if images[0].modality == "image" else self._clips_thread
        results: list[Any] = await asyncio.get_running_loop().run_in_executor(
            thread, self._watched, list, map(self._prepare, images, files)
        )
        reports, pixels = zip(*results, strict=True)
        return reports, *pixels

    async def forecast(self, clip: KeyedFile, file: bytes) -> Forecast:
        """Tell how large a clip will be, even while this or another clip is being decoded."""
        return await asyncio.get_running_loop().run_in_executor(
            self._forecasts_thread, self._watched, self._forecast, clip, file
        )

    async def find_stored(self, resolved: ResolvedModel) -> dict[Any, StoredFile]:
        """List the files of `cache.preload`. Raises if their settings differ from the pool's."""
        from raypool.encoders.preload import find_stored

        return await self._on_thread(find_stored, resolved)

    async def stored(self, files: list[Any], width: int, room: int) -> AsyncIterator[Any]:
        """Stream the items of stored embedding files, up to a total of `room` bytes.

        Each item takes two yields: its key, layout and size, and then its embeddings. So the router
        can cache the embeddings without reading them.
        """
        from raypool.encoders.preload import stored_images

        images = stored_images(files, self._backend, self._resolved, width)
        seen: set[Key] = set()
        while image := await self._on_thread(next, images, None):
            key, layout, rows = image
            if key in seen:
                continue
            if (room := room - entry_bytes(layout, rows.data.nbytes)) < 0:
                return
            seen.add(key)
            yield key, layout, rows.data.nbytes
            yield rows

    def _forecast(self, clip: KeyedFile, file: bytes) -> Forecast:
        try:
            return self._backend.forecast_clip(self._media(clip, file))
        except Exception:  # `prepare` reports what is wrong with the file
            return Forecast()

    def _media(self, item: KeyedFile, file: bytes) -> Media:
        media = Media.of(file, self._resolved.config, item.modality, item.options)
        return replace(media, on_frame=self._next_step) if item.modality == "video" else media

    def _prepare(self, image: KeyedFile, file: File) -> tuple[FileReport | RaypoolError, Any]:
        try:
            (layout, packed, pickles), seconds = stopwatch(self._preprocess, image, file)
        except Exception as error:
            # The copy has no traceback, which would keep the file and its pixels in a cycle.
            return copy.copy(as_raypool_error(error)), None
        tiles = tuple(tile_key(self._resolved.fingerprint, each) for each in packed.tile_hashes)
        nbytes, costs = sum(map(len, pickles)), (*packed.tile_costs,)
        report = FileReport(layout, tiles, nbytes, seconds, costs, packed.whole_bytes)
        # Ray shares numpy arrays without a copy.
        return report, [np.frombuffer(each, np.uint8) for each in pickles]

    def _preprocess(self, image: KeyedFile, file: File) -> tuple[Layout, Packed, list[bytes]]:
        from raypool.encoders.pickling import dumps  # only here, as it imports torch

        pages = 1
        sizes: tuple[tuple[int, int], ...] = ()
        try:
            if isinstance(file, Tensors):
                # The tensors may have the key of a document's page, so keep its page count.
                pages = file.layout.pages if file.layout else 1
                item, layout = self._backend.preprocess_tensors(file)
            else:
                if image.page:
                    file, pages, sizes = self._draw(file, image.page)
                result = self._backend.preprocess(self._media(image, file))
                item, layout = result.item, result.layout
        except ValueError as error:
            raise BadRequestError(str(error)) from None
        if not all(0 <= token < self._resolved.vocab_size for token in layout.tokens or ()):
            raise RaypoolError("the backend's `tokens` has an id outside the model's vocabulary")
        packed = self._backend.pack_item(item, layout.cost)
        layout = replace(layout, modality=image.modality, pages=pages, page_sizes=sizes)
        return layout, packed, [*map(dumps, packed.pieces)]

    def _draw(self, file: bytes, number: int) -> tuple[bytes, int, tuple[tuple[int, int], ...]]:
        """Draw a document's page. Returns the page's image, the page count and the page sizes.

        The sizes are those of all pages, and are given only with the first of several pages.
        """
        limits = self._resolved.config.media
        page, count = self._pages.run(partial(request_page, file, number, limits), limits)
        if number == 1 and 1 < count <= limits.max_pages:  # a longer one is never sent whole
            # A damaged page fails later, when it is drawn, with an error that gives its number.
            with suppress(BadRequestError):
                return page, count, self._pages.run(partial(page_sizes, file, limits), limits)
        return page, count, ()

    async def status(self) -> PreprocessorStatus:
        return {**await super().status(), "images_decoded": self._decoded}
