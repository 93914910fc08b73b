"""A request's side of the router: from files to layouts, and from layouts to rows."""

import asyncio
from collections.abc import Mapping, Sequence

import ray
from ray.actor import ActorHandle

from raypool.actors.base import call, gather_or_cancel
from raypool.errors import BadRequestError, RaypoolError, about_image
from raypool.types import Encoded, File, Key, Layout, Prepared, Source

_TENSORS = "features.kwargs_data"


class RouterClient:
    """Without images, `prepare` and `encode` make no call."""

    def __init__(self, router: ActorHandle) -> None:
        self._router = router

    async def prepare(
        self, files: Sequence[tuple[Key, File | None]], pixels: bool = False
    ) -> list[Encoded | Prepared]:
        """One record per file, in order. Only a file that the router has never seen is sent.

        With `pixels`, every record is `Prepared`.
        """
        keys = [key for key, _ in files]
        distinct = dict(files) | {key: file for key, file in files if file is not None}

        async def one(key: Key, known: Encoded | Prepared | None) -> Encoded | Prepared:
            if known is not None:
                return known
            if distinct[key] is None:
                cause = "its key is not in the cache; resend the request with the image's tensors"
                raise about_image(keys.index(key), BadRequestError(cause, param=_TENSORS))
            file = await asyncio.to_thread(ray.put, distinct[key])
            outcome = await call(self._router.prepare.remote(key, [file], pixels), "router")
            if isinstance(outcome, RaypoolError):
                raise about_image(keys.index(key), outcome)
            return outcome

        if not files:
            return []
        known = await call(self._router.lookup.remote([*distinct], pixels), "router")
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
                    if outcome.status == 500 and missing[key].layout.claimed:
                        cause = f"its tensors do not give the rows of its span: {outcome}"
                        outcome = BadRequestError(cause, param=_TENSORS)
                    raise about_image(keys.index(key), outcome)
                done[key] = outcome, source
        return [done[key] for key in dict.fromkeys(keys)]

    async def vouch(self, origins: Mapping[Key, tuple[Key, Layout]]) -> None:
        await call(self._router.vouch.remote(origins), "router")

    async def origin(self, tensors: Key) -> tuple[Key, Layout] | None:
        return await call(self._router.origin.remote(tensors), "router")

    async def reset_cache(self) -> int:
        return await call(self._router.reset_cache.remote(), "router")
