"""One prompt's images, on their way to rows."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any

from ray import ObjectRef

from raypool.core.keys import key_with_options
from raypool.errors import LostError
from raypool.frontend.link import Link
from raypool.frontend.names import Names
from raypool.router.client import RouterClient
from raypool.rpc.actor import fetch
from raypool.types import Encoded, Key, Layout, Layouts, Options, Source


class RequestImages:
    """It keeps the files, so that whatever the cluster loses can be made again."""

    def __init__(self, link: Link, names: Names, options: Options) -> None:
        self._link, self._names, self._options = link, names, options
        self._prepared: list[Any] | None = None
        self._sources: list[Source] | None = None
        self._encoding = asyncio.Lock()
        self.keys: list[Key] = []
        """In the prompt's order, after `prepare`."""
        self.layouts: dict[Key, Layout] = {}
        self.encoded: list[Encoded] = []
        """Each distinct image, after `encode`."""

    async def prepare(self, pixels: bool = False) -> Layouts:
        """Find each image's layout, decoding only those that the pool does not know."""

        async def attempt() -> list[Any]:
            images = await self._prepare_on(router := self._link.router, pixels)
            await self._names.remember(router)  # only now, so that a broken file spoils no uuid
            return images

        self._prepared = images = await self._link.persist(attempt, "a preprocessor")
        self.keys = [image.key for image in images]
        self.layouts = {image.key: image.layout for image in images}
        return [(image.key, image.layout) for image in images]

    async def encode(self) -> list[Source]:
        """Have the rows made, once for all of a request's beams. Tells where each came from."""

        async def attempt() -> list[tuple[Encoded, Source]]:
            router, prepared, self._prepared = self._link.router, self._prepared, None
            return await router.encode(prepared or await self._prepare_on(router))

        async with self._encoding:
            if self._sources is None:
                results = await self._link.persist(attempt, "an encoder")
                self.encoded = [image for image, _ in results]
                self._sources = [source for _, source in results]
            return self._sources

    async def encode_again(self) -> None:
        """Encode this request's images again, after Ray lost their rows."""
        refs = {image.key: image.rows[0] for image in self.encoded}
        for image in self.encoded:
            refs |= zip(image.tiles, image.rows, strict=False)
        await self._forget(refs)
        self._sources = None
        await self.encode()

    async def rows(self) -> dict[Key, Any]:
        """The pieces of each image, after `encode`."""

        async def attempt() -> dict[Key, Any]:
            try:
                return {i.key: [await fetch(ref) for ref in i.rows] for i in self.encoded}
            except LostError:
                await self.encode_again()
                raise

        return await self._link.persist(attempt, "the rows")

    async def pixels(self) -> list[Any]:
        """After `prepare(pixels=True)`."""

        async def attempt() -> list[Any]:
            images = self._prepared or []
            try:
                return [await fetch(image.pixels) for image in images]
            except LostError:
                await self._forget({image.key: image.pixels for image in images})
                await self.prepare(pixels=True)
                raise

        return await self._link.persist(attempt, "the pixels")

    async def _prepare_on(self, router: RouterClient, pixels: bool = False) -> list[Any]:
        options, files = self._options, await self._names.files(router)
        asked = [replace(f, key=key_with_options(f.key, options), options=options) for f in files]
        return await router.prepare(asked, pixels)

    async def _forget(self, refs: dict[Key, ObjectRef]) -> None:
        with contextlib.suppress(LostError):  # a new router has nothing to forget
            await self._link.router.forget(refs)
