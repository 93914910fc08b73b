"""A request's first steps: from its images, in whatever form, to their keys and layouts."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raypool.actors.base import gather_or_cancel
from raypool.actors.router_client import RouterClient
from raypool.core.keys import image_key, tensors_key
from raypool.errors import RaypoolError, about_image
from raypool.media.limits import Allowance, check_count
from raypool.media.sources import read
from raypool.types import Cached, File, Key, Layouts, Resolved, Tensors


class Intake:
    def __init__(self, resolved: Resolved, router: RouterClient) -> None:
        self._media, self._fingerprint = resolved.config.media, resolved.fingerprint
        self._router = router

    async def read(self, sources: Sequence[Any]) -> list[tuple[Key, File | None]]:
        """Each image's key, and its file unless the client named only the key."""
        check_count(len(sources), self._media)
        allowance = Allowance(self._media)

        async def one(index: int, source: Any) -> tuple[Key, File | None]:
            if isinstance(source, Cached):
                return source.key, None
            if isinstance(source, Tensors):
                return await self._identify(source)
            try:
                file = await read(source, allowance)
            except RaypoolError as error:
                raise about_image(index, error) from None
            return await asyncio.to_thread(image_key, self._fingerprint, file), file

        return await gather_or_cancel(one(*pair) for pair in enumerate(sources))

    async def _identify(self, tensors: Tensors) -> tuple[Key, Tensors]:
        """By their own hash. If this pool rendered them, that leads back to their image."""
        key = await asyncio.to_thread(tensors_key, self._fingerprint, tensors.data, tensors.span)
        key, layout = await self._router.origin(key) or (key, None)
        return key, replace(tensors, layout=layout)

    async def vouch(self, images: Layouts, tensors: list[str], spans: list[list[int]]) -> None:
        """Remember that the pool rendered these tensors from these images."""

        def keys() -> Iterator[Key]:
            for data, span in zip(tensors, spans, strict=True):
                yield tensors_key(self._fingerprint, data, span)

        await self._router.vouch(await asyncio.to_thread(dict, zip(keys(), images, strict=True)))
