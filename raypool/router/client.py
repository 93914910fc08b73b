"""A request's side of the router: from files to layouts, and from layouts to rows."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.actor import ActorHandle

from raypool.errors import BadRequestError, LostError, RaypoolError, about_image
from raypool.router.router import Router
from raypool.rpc.channel import Channel
from raypool.types import SMALL_BYTES, Encoded, Key, Keyed, Layout, Prepared, Source

_TENSORS = "features.kwargs_data"


class RouterClient:
    """Without images, `prepare` and `encode` make no call."""

    def __init__(self, router: ActorHandle | None) -> None:
        """`None` while the router is being replaced."""
        self.router = router
        self._channel = None if router is None else Channel(router, "router")
        self._putting: tuple[list[Sequence[Keyed]], asyncio.Task[list[Any]]] | None = None

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            raise LostError("the router is restarting")
        return self._channel

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()

    async def prepare(
        self, files: Sequence[Keyed], pixels: bool = False
    ) -> list[Encoded | Prepared]:
        """One record per file, in order. A large file is sent only if the router lacks it.

        With `pixels`, every record is `Prepared`.
        """
        if not (keys := [file.key for file in files]):
            return []
        given = {file.key: file for file in files if file.file is not None}
        distinct = [*dict.fromkeys(keys)]
        images: dict[Key, Any] = dict.fromkeys(distinct)
        # For small files, asking first would cost more than sending them.
        if len(given) < len(distinct) or _carried_bytes([*given.values()]) >= SMALL_BYTES:
            known = await self.channel.call(Router.lookup, distinct, pixels)
            images |= zip(distinct, known, strict=True)
        missing = [key for key in distinct if images[key] is None]
        for key in (key for key in missing if key not in given):
            cause = "its key is not in the cache; resend the request with the image's tensors"
            raise about_image(keys.index(key), BadRequestError(cause, param=_TENSORS))
        if missing:
            sent = await self._put([given[key] for key in missing])
            nbytes = _carried_bytes(sent)
            prepared = await self.channel.call(Router.prepare, sent, pixels, nbytes=nbytes)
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
        prepared = (image for image in images if isinstance(image, Prepared))
        if missing := {image.key: image for image in prepared if image.key not in done}:
            nbytes = sum(image.layout.nbytes for image in missing.values())
            outcomes = await self.channel.call(Router.encode, [*missing.values()], nbytes=nbytes)
            for key, (outcome, source) in zip(missing, outcomes, strict=True):
                if isinstance(outcome, RaypoolError):
                    if outcome.status == 500 and missing[key].layout.claimed:
                        cause = f"its tensors do not give the rows of its span: {outcome}"
                        outcome = BadRequestError(cause, param=_TENSORS)
                    raise about_image(keys.index(key), outcome)
                done[key] = outcome, source
        return [done[key] for key in dict.fromkeys(keys)]

    async def forget(self, refs: Mapping[Key, ray.ObjectRef]) -> None:
        await self.channel.call(Router.forget, {key: ref.hex() for key, ref in refs.items()})

    async def remember_rendered(self, origins: Mapping[Key, tuple[Key, Layout]]) -> None:
        await self.channel.call(Router.remember_rendered, origins)

    async def origin(self, tensors: Key) -> tuple[Key, Layout] | None:
        return await self.channel.call(Router.origin, tensors)

    async def remember_named(self, named: Sequence[tuple[str, Keyed]]) -> None:
        """Note each file under its name, and send those that the router lacks."""
        names = [(name, file.key, file.nbytes) for name, file in named]
        if wanted := await self.channel.call(Router.note_names, names):
            files = {file.key: file for _, file in named if file.key in wanted}
            sent = await self._put([*files.values()])
            await self.channel.call(Router.keep, sent, nbytes=_carried_bytes(sent))

    async def find_named(self, names: Sequence[str]) -> list[Keyed | BadRequestError]:
        return await self.channel.call(Router.find_named, names)

    async def reset_cache(self) -> int:
        return await self.channel.call(Router.reset_cache)

    async def _put(self, files: Sequence[Keyed]) -> Sequence[Keyed]:
        """Move large files to the object store. The router then passes them on unread."""
        if _carried_bytes(files) < SMALL_BYTES:
            return files
        self._putting = self._putting or ([], asyncio.create_task(self._put_gathered()))
        gathered, putting = self._putting
        index = len(gathered)
        gathered.append(files)
        if isinstance(sent := (await asyncio.shield(putting))[index], Exception):
            raise sent
        return sent

    async def _put_gathered(self) -> list[Any]:
        """The files of one turn of the loop return together, so that their calls travel so too."""
        assert self._putting is not None
        (gathered, _), self._putting = self._putting, None
        return await asyncio.to_thread(list, map(_put_all, gathered))


def _put_all(files: Sequence[Keyed]) -> list[Keyed] | Exception:
    try:
        return [f if _is_stored(f) else replace(f, file=ray.put(f.file)) for f in files]
    except Exception as error:  # for this request alone
        return error


def _is_stored(file: Keyed) -> bool:
    return isinstance(file.file, ray.ObjectRef)


def _carried_bytes(files: Sequence[Keyed]) -> int:
    """What a call with these would carry itself."""
    return sum(file.nbytes for file in files if not _is_stored(file))
