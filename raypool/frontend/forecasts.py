"""Forecasts the size of a request's items, while the preprocessors are still at work on them."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from raypool.encoders.vllm.processor.forecast import Forecaster, Size
from raypool.errors import UnavailableError
from raypool.frontend.pool_client import PoolClient
from raypool.frontend.vllm.prompts import Prompts
from raypool.media.decode import declared_size
from raypool.protocol.media import Forecast, KeyedFile, Layout, Options


class Forecasts:
    """Lower bounds on the sizes of one request's items. Nothing is computed until it is read.

    An image's header is read here. Only a preprocessor opens a document or a clip, as FFmpeg and
    PDFium may crash on a bad file. Images with options of their own have no forecast.
    """

    def __init__(self, pool: PoolClient, prompts: Prompts) -> None:
        self._pool, self._prompts = pool, prompts
        self._images: list[bytes] = []
        self._pages: list[Size] = []
        self._clips: list[tuple[KeyedFile, int]] = []
        """Each clip, and how many times the request has it."""
        self._has_images, self._has_the_rest = asyncio.Event(), asyncio.Event()
        """The images are known at once. Pages and clips are known once the documents are open."""

    def add_images(self, files: Sequence[KeyedFile]) -> None:
        images = [each for each in files if each.modality == "image" and not each.page]
        plain = [each.file for each in images if each.options == Options()]
        self._images = [file for file in plain if isinstance(file, bytes)]
        self._has_images.set()

    def add_pages(self, first_pages: Sequence[tuple[KeyedFile, Layout]]) -> None:
        plain = [layout for file, layout in first_pages if file.options == Options()]
        self._pages = [size for layout in plain for size in layout.page_sizes]

    def add_clips(self, items: Sequence[KeyedFile], sent: Sequence[KeyedFile]) -> None:
        """Record the clips among the request's `items`.

        `sent` are the items as they went to the router, with large files in the object store. A
        forecast uses that copy of the file.
        """
        times = Counter(item.key for item in items if item.modality != "image")
        clips = {item.key: replace(item, file=None) for item in items if item.key in times}
        clips |= {item.key: item for item in sent if item.key in times}
        self._clips = [(clips[key], count) for key, count in times.items()]
        self._has_the_rest.set()

    def costs(self) -> AsyncIterator[int]:
        return self._read(Forecaster.cost, lambda clip: clip.cost)

    def tensor_bytes(self) -> AsyncIterator[int]:
        return self._read(Forecaster.tensor_bytes, lambda clip: clip.tensor_bytes)

    async def _read(
        self, of_size: Callable[[Forecaster, Size], int], of_clip: Callable[[Forecast], int]
    ) -> AsyncIterator[int]:
        """Yield a forecast for each item. It may wait forever, so the caller must cancel it."""
        await self._has_images.wait()
        for size in await asyncio.to_thread(list, filter(None, map(declared_size, self._images))):
            yield await self._prompts.forecast(of_size, size)
        await self._has_the_rest.wait()
        for size in self._pages:
            yield await self._prompts.forecast(of_size, size)
        with suppress(UnavailableError):  # the router is being replaced
            for clip, times in self._clips:
                if not isinstance(forecast := await self._pool.router.forecast(clip), Forecast):
                    return  # the clip may have killed its preprocessor, and so may the next
                yield times * of_clip(forecast)
