"""The front end's calls to the router, which turn files into layouts and then into embeddings."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import ray
from ray.actor import ActorHandle

from raypool.errors import BadRequestError, LostError, RaypoolError
from raypool.lru import LruCache
from raypool.protocol.engine import Offer
from raypool.protocol.media import (
    SMALL_BYTES,
    Encoded,
    Forecast,
    Key,
    KeyedFile,
    Need,
    Prepared,
    Purpose,
    Reuse,
    Seen,
)
from raypool.router.policy.affinity import Assignment, PromptOutline
from raypool.router.records import ClientRecords, EngineAssignments
from raypool.router.router import Router, Started
from raypool.runtime.channel import Channel

OnSent: TypeAlias = Callable[[Sequence[KeyedFile]], None]

TENSORS = "features.kwargs_data"
_REMEMBERED_SENDINGS = 20_000


def not_cached() -> BadRequestError:
    cause = "its key is not in the cache; resend the request with the image's tensors"
    return BadRequestError(cause, param=TENSORS)


class RouterClient:
    """A front end's connection to the router. Most methods mirror those of `Router`."""

    def __init__(self, router: ActorHandle | None) -> None:
        """`router` is `None` while the router is being replaced."""
        self.router = router
        self._channel = None if router is None else Channel(router, "router")
        self._noted = LruCache[bool](_REMEMBERED_SENDINGS)
        self._putting: tuple[list[Sequence[KeyedFile]], asyncio.Task[list[Any]]] | None = None

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            raise LostError("the router is restarting")
        return self._channel

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()

    async def prepare(
        self,
        files: Sequence[KeyedFile],
        need: Need,
        purpose: Purpose = "encode",
        max_cost: float | None = None,
        on_sent: OnSent | None = None,
        priority: int = 0,
    ) -> list[Seen | Encoded | Prepared | RaypoolError | None]:
        """Return a record for each distinct file. A large file is sent only if the pool lacks it.

        For a key that comes without its file, the record holds the embeddings or the pixels,
        because nothing could make them again. With `max_cost`, the result is `None` for the files
        that `Router.prepare` did not reach. `on_sent` gets the files as they go to the router.
        """
        bare: Need = "rows" if need == "layout" else need
        needs = {file.key: bare if file.file is None else need for file in files}
        images: dict[Key, Any] = dict.fromkeys(needs)
        # For small files, asking first would cost more than sending them.
        if any(file.file is None for file in files) or _carried_bytes(files) >= SMALL_BYTES:
            known = await self.channel.call(Router.lookup, needs, purpose)
            images |= zip(needs, known, strict=True)
        missing = [file for file in files if images[file.key] is None]
        if gone := [file.key for file in missing if file.file is None]:
            return [not_cached() if key in gone else images[key] for key in needs]
        if max_cost is not None:
            max_cost -= sum(image.layout.cost for image in images.values() if image)
        if missing and (max_cost is None or max_cost >= 0):
            sent = await self._put(missing)
            if on_sent:
                on_sent(sent)
            prepared = await self.channel.call(
                Router.prepare, sent, need, purpose, max_cost, priority, nbytes=_carried_bytes(sent)
            )
            images |= zip((file.key for file in missing), prepared, strict=False)
        return [*images.values()]

    async def check_room(self, keys: Sequence[Key]) -> None:
        needs: dict[Key, Need] = dict.fromkeys(keys, "layout")
        await self.channel.call(Router.lookup, needs, "encode")

    async def forecast(self, clip: KeyedFile) -> Forecast | RaypoolError:
        nbytes = _carried_bytes([clip] if clip.file else [])
        return await self.channel.call(Router.forecast, clip, nbytes=nbytes)

    def start(
        self,
        images: Sequence[Prepared],
        skips_seen: bool,
        offer: Offer | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[Started, None]:
        """Start encoding, and yield how each item is reused and who encodes it.

        Until the stream is closed, the router keeps the embeddings for `rows` to take.
        """
        nbytes = sum(image.layout.nbytes for image in images)
        return self.channel.stream(Router.start, images, skips_seen, offer, priority, nbytes=nbytes)

    def count_pixels(self, nbytes: int) -> AsyncGenerator[None, None]:
        return self.channel.stream(Router.count_pixels, nbytes)

    async def rows(
        self, key: Key, pixels: Prepared | None = None, is_counted: bool = False, priority: int = 0
    ) -> tuple[Encoded | RaypoolError, Reuse] | None:
        nbytes = pixels.layout.nbytes if pixels else 0
        return await self.channel.call(
            Router.rows, key, pixels, is_counted, priority, nbytes=nbytes
        )

    def assign(
        self, engines: Sequence[int], prompt: PromptOutline, fingerprint: str | None
    ) -> AsyncGenerator[Assignment, None]:
        """Yields the request's engine. The request counts as load there until the stream closes."""
        return self.channel.stream(EngineAssignments.assign, engines, prompt, fingerprint)

    def note_abandoned(self, fingerprint: str, engine: int) -> None:
        if self._channel is not None:  # a new router starts without such records
            self._channel.tell(EngineAssignments.note_abandoned, fingerprint, engine)

    def absolve(self, fingerprint: str) -> None:
        if self._channel is not None:
            self._channel.tell(EngineAssignments.absolve, fingerprint)

    async def forget(self, refs: Mapping[Key, ray.ObjectRef]) -> None:
        await self.channel.call(Router.forget, {key: ref.hex() for key, ref in refs.items()})

    async def remember_named(self, named: Sequence[tuple[str, KeyedFile]]) -> None:
        """Record each file under its uuid's name, and send the files that the router lacks."""
        names = [(name, file.key, file.nbytes) for name, file in named]
        if wanted := await self.channel.call(ClientRecords.note_names, names):
            files = {file.key: file for _, file in named if file.key in wanted}
            sent = await self._put([*files.values()])
            await self.channel.call(ClientRecords.keep, sent, nbytes=_carried_bytes(sent))

    async def find_named(self, names: Sequence[str]) -> list[KeyedFile | BadRequestError]:
        return await self.channel.call(ClientRecords.find_named, names)

    async def note_sender(self, sender: str, keys: Sequence[Key], may_skip: bool) -> None:
        """Record that the sender has sent these items.

        With `may_skip`, keys that this front end has recorded recently need no call.
        """
        if new := [key for key in keys if not (may_skip and self._noted.use(sender + key))]:
            await self.channel.call(ClientRecords.note_sender, sender, new)
            for key in new:
                self._noted.put(sender + key, True, 1)

    async def unknown_to(self, sender: str, keys: Sequence[Key]) -> list[Key]:
        return await self.channel.call(ClientRecords.unknown_to, sender, keys) if keys else []

    async def _put(self, files: Sequence[KeyedFile]) -> Sequence[KeyedFile]:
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
        """Put the files from one turn of the event loop into the object store.

        Their callers resume together, so their calls to the router travel together too.
        """
        assert self._putting is not None
        (gathered, _), self._putting = self._putting, None
        return await asyncio.to_thread(list, map(partial(_put_all, {}), gathered))


def _put_all(refs: dict[int, Any], files: Sequence[KeyedFile]) -> list[KeyedFile] | Exception:
    """Put one prompt's files into the object store, unless `refs` has them by their `id`.

    So the pages of a document share one object, and so do the prompts that have the same query.
    """
    distinct = {id(each.file): each.file for each in files if not _is_stored(each)}
    try:
        refs |= {each: ray.put(file) for each, file in distinct.items() if each not in refs}
        return [replace(each, file=refs.get(id(each.file), each.file)) for each in files]
    except Exception as error:  # returned, so that only this request fails
        return error


def _is_stored(file: KeyedFile) -> bool:
    return isinstance(file.file, ray.ObjectRef)


def _carried_bytes(files: Sequence[KeyedFile]) -> int:
    """The bytes that a call would carry inline: the size of the files not in the object store."""
    return sum(file.nbytes for file in files if not _is_stored(file))
