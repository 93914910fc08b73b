"""A request's side of the router: from files to layouts, and from layouts to rows."""

import asyncio
from collections.abc import Sequence

import ray
from ray.actor import ActorHandle

from raypool.actors.base import call, gather_or_cancel
from raypool.errors import RaypoolError, about_image
from raypool.types import Encoded, Key, Prepared, Source


class RouterClient:
    """Without images, neither method makes a call."""

    def __init__(self, router: ActorHandle) -> None:
        self._router = router

    async def prepare(self, files: Sequence[tuple[Key, bytes]]) -> list[Encoded | Prepared]:
        """One record per file, in order. Only a file that the router has never seen is sent."""
        keys, distinct = [key for key, _ in files], dict(files)

        async def one(key: Key, known: Encoded | Prepared | None) -> Encoded | Prepared:
            if known is not None:
                return known
            file = await asyncio.to_thread(ray.put, distinct[key])
            outcome = await call(self._router.prepare.remote(key, [file]), "router")
            if isinstance(outcome, RaypoolError):
                raise about_image(keys.index(key), outcome)
            return outcome

        known = await call(self._router.lookup.remote([*distinct]), "router") if files else []
        images = {image.key: image for image in await gather_or_cancel(map(one, distinct, known))}
        return [images[key] for key in keys]

    async def encode(self, images: Sequence[Encoded | Prepared]) -> list[tuple[Encoded, Source]]:
        """The rows of each distinct image, in order, and where they came from."""
        keys = [image.key for image in images]
        done: dict[Key, tuple[Encoded, Source]] = {
            image.key: (image, "hit") for image in images if isinstance(image, Encoded)
        }
        if missing := {image.key: image for image in images if image.key not in done}:
            outcomes = await call(self._router.encode.remote([*missing.values()]), "router")
            for key, (outcome, source) in zip(missing, outcomes, strict=True):
                if isinstance(outcome, RaypoolError):
                    raise about_image(keys.index(key), outcome)
                done[key] = outcome, source
        return [done[key] for key in dict.fromkeys(keys)]
