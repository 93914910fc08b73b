"""One request's images, on their way to rows."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ray import ObjectRef

from raypool.errors import LostError
from raypool.frontend.link import Link
from raypool.rpc.actor import fetch
from raypool.types import Encoded, File, Key, Layouts, Source


class RequestImages:
    """It keeps the files, so that whatever the cluster loses can be made again."""

    def __init__(self, link: Link, files: Sequence[tuple[Key, File | None]]) -> None:
        self._link, self._files = link, files
        self._prepared: list[Any] | None = None
        self.encoded: list[Encoded] = []
        """Each distinct image."""

    async def prepare(self, pixels: bool = False) -> Layouts:
        images = await self._link.persist(
            lambda: self._link.router.prepare(self._files, pixels), "a preprocessor"
        )
        self._prepared = images
        return [(image.key, image.layout) for image in images]

    async def encode(self) -> list[Source]:
        async def attempt() -> list[tuple[Encoded, Source]]:
            router, prepared, self._prepared = self._link.router, self._prepared, None
            return await router.encode(prepared or await router.prepare(self._files))

        results = await self._link.persist(attempt, "an encoder")
        self.encoded = [image for image, _ in results]
        return [source for _, source in results]

    async def encode_again(self) -> None:
        """After its rows were lost."""
        refs = {image.key: image.rows[0] for image in self.encoded}
        for image in self.encoded:
            refs |= zip(image.tiles, image.rows, strict=False)
        await self._forget(refs)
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

    async def _forget(self, refs: dict[Key, ObjectRef]) -> None:
        with contextlib.suppress(LostError):  # a new router has nothing to forget
            await self._link.router.forget(refs)
