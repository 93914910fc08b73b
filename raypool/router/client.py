"""A request's side of the router: from files to layouts, and from layouts to rows."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.actor import ActorHandle

from raypool.errors import BadRequestError, LostError, RaypoolError, about_image
from raypool.rpc.bundles import Bundler
from raypool.types import SMALL_BYTES, Encoded, File, Key, Layout, Prepared, Source

_TENSORS = "features.kwargs_data"


class RouterClient:
    """Without images, `prepare` and `encode` make no call."""

    def __init__(self, router: ActorHandle | None) -> None:
        """`None` while the router is being replaced."""
        self.router = router
        self._bundler = None if router is None else Bundler(router, "router")
        self._putting: tuple[list[Mapping[Key, File]], asyncio.Task[list[Any]]] | None = None

    async def _call(self, method: str, *args: Any, nbytes: int = 0) -> Any:
        if self._bundler is None:
            raise LostError("the router is restarting")
        return await self._bundler.call(method, *args, nbytes=nbytes)

    async def prepare(
        self, files: Sequence[tuple[Key, File | None]], pixels: bool = False
    ) -> list[Encoded | Prepared]:
        """One record per file, in order. A large file is sent only if the router lacks it.

        With `pixels`, every record is `Prepared`.
        """
        if not (keys := [key for key, _ in files]):
            return []
        given = {key: file for key, file in files if file is not None}
        distinct = [*dict.fromkeys(keys)]
        images: dict[Key, Any] = dict.fromkeys(distinct)
        if len(given) < len(distinct) or not _is_small(given):  # or asking costs more than sending
            images |= zip(distinct, await self._call("lookup", distinct, pixels), strict=True)
        missing = [key for key in distinct if images[key] is None]
        for key in (key for key in missing if key not in given):
            cause = "its key is not in the cache; resend the request with the image's tensors"
            raise about_image(keys.index(key), BadRequestError(cause, param=_TENSORS))
        if missing:
            sent = await self._put({key: given[key] for key in missing})
            nbytes = sum(
                size for file, size in sent.values() if not isinstance(file, ray.ObjectRef)
            )
            prepared = await self._call("prepare", sent, pixels, nbytes=nbytes)
            images |= zip(missing, prepared, strict=True)
        for index, key in enumerate(keys):
            if isinstance(images[key], RaypoolError):
                raise about_image(index, images[key])
        return [images[key] for key in keys]

    async def encode(self, images: Sequence[Encoded | Prepared]) -> list[tuple[Encoded, Source]]:
        """The rows of each distinct image, in order, and where they came from."""
        keys = [image.key for image in images]
        done: dict[Key, tuple[Encoded, Source]] = {
            image.key: (image, "hit") for image in images if isinstance(image, Encoded)
        }
        if missing := {image.key: image for image in images if image.key not in done}:
            nbytes = sum(image.layout.nbytes for image in missing.values())
            outcomes = await self._call("encode", [*missing.values()], nbytes=nbytes)
            for key, (outcome, source) in zip(missing, outcomes, strict=True):
                if isinstance(outcome, RaypoolError):
                    if outcome.status == 500 and missing[key].layout.claimed:
                        cause = f"its tensors do not give the rows of its span: {outcome}"
                        outcome = BadRequestError(cause, param=_TENSORS)
                    raise about_image(keys.index(key), outcome)
                done[key] = outcome, source
        return [done[key] for key in dict.fromkeys(keys)]

    async def forget(self, refs: Mapping[Key, ray.ObjectRef]) -> None:
        await self._call("forget", {key: ref.hex() for key, ref in refs.items()})

    async def remember_rendered(self, origins: Mapping[Key, tuple[Key, Layout]]) -> None:
        await self._call("remember_rendered", origins)

    async def origin(self, tensors: Key) -> tuple[Key, Layout] | None:
        return await self._call("origin", tensors)

    async def reset_cache(self) -> int:
        return await self._call("reset_cache")

    async def _put(self, files: Mapping[Key, File]) -> dict[Key, tuple[Any, int]]:
        """Inside a dict, a ref reaches the router without Ray fetching the file for it."""
        if _is_small(files):
            return {key: (file, len(file)) for key, file in files.items()}
        self._putting = self._putting or ([], asyncio.create_task(self._put_gathered()))
        gathered, putting = self._putting
        index = len(gathered)
        gathered.append(files)
        if isinstance(sent := (await asyncio.shield(putting))[index], Exception):
            raise sent
        return sent

    async def _put_gathered(self) -> list[Any]:
        """The files of one turn of the loop return together, so that their calls stay a bundle."""
        assert self._putting is not None
        (gathered, _), self._putting = self._putting, None
        return await asyncio.to_thread(list, map(_put_all, gathered))


def _put_all(files: Mapping[Key, File]) -> dict[Key, tuple[ray.ObjectRef, int]] | Exception:
    try:
        return {key: (ray.put(file), len(file)) for key, file in files.items()}
    except Exception as error:  # for this request alone
        return error


def _is_small(files: Mapping[Key, File]) -> bool:
    return sum(map(len, files.values())) < SMALL_BYTES
