"""A request's first steps: from its images, in whatever form, to their keys and layouts."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raypool.core.keys import image_key, tensors_key
from raypool.errors import OverloadedError, RaypoolError, about_image
from raypool.frontend.images import RequestImages
from raypool.frontend.link import Link
from raypool.media.limits import Allowance, check_count
from raypool.media.sources import read
from raypool.rpc.actor import gather_or_cancel
from raypool.types import SMALL_BYTES, Cached, File, Key, Layouts, Resolved, Tensors


class Intake:
    def __init__(self, resolved: Resolved, link: Link) -> None:
        self._media, self._fingerprint = resolved.config.media, resolved.fingerprint
        self._link, self._max_reading = link, resolved.config.server.max_pending_size
        self._reading: set[Allowance] = set()

    async def read(self, sources: Sequence[Any]) -> RequestImages:
        check_count(len(sources), self._media)
        allowance = Allowance(self._media, self._check_downloads)

        async def one(index: int, source: Any) -> tuple[Key, File | None]:
            """The image's key, and its file unless the client named only the key."""
            if isinstance(source, Cached):
                return source.key, None
            if isinstance(source, Tensors):
                return await self._identify(source)
            try:
                file = await read(source, allowance)
            except RaypoolError as error:
                raise about_image(index, error) from None
            if len(file) < SMALL_BYTES:
                return image_key(self._fingerprint, file), file
            return await asyncio.to_thread(image_key, self._fingerprint, file), file

        began = time.perf_counter()
        self._reading.add(allowance)
        try:
            files = await gather_or_cancel(one(*pair) for pair in enumerate(sources))
        finally:
            self._reading.remove(allowance)
        if files:
            self._link.events.observe(time.perf_counter() - began, "stage_seconds", "fetch")
        return RequestImages(self._link, files)

    def _check_downloads(self) -> None:
        """The router admits an image only once it is read, as its key comes from its bytes."""
        if not self._link.waits and sum(a.spent for a in self._reading) > self._max_reading:
            limit = f"server.max_pending_size ({self._max_reading.human_readable()})"
            raise OverloadedError(f"the images being fetched exceed {limit}; try later")

    async def _identify(self, tensors: Tensors) -> tuple[Key, Tensors]:
        """By their own hash. If this pool rendered them, that leads back to their image."""
        key = await asyncio.to_thread(tensors_key, self._fingerprint, tensors.data, tensors.span)
        origin = await self._link.persist(lambda: self._link.router.origin(key), "the router")
        return (origin[0], replace(tensors, layout=origin[1])) if origin else (key, tensors)

    async def remember_rendered(
        self, images: Layouts, tensors: list[str], spans: list[list[int]]
    ) -> None:
        """Remember that the pool rendered these tensors from these images."""

        def keys() -> Iterator[Key]:
            for data, span in zip(tensors, spans, strict=True):
                yield tensors_key(self._fingerprint, data, span)

        origins = await asyncio.to_thread(lambda: dict(zip(keys(), images, strict=True)))
        await self._link.persist(lambda: self._link.router.remember_rendered(origins), "the router")
