"""What the router remembers about requests and clients, beside the cache and its queues."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace

import ray
from ray import ObjectRef

from raypool.errors import BadRequestError
from raypool.protocol.media import Key, KeyedFile, Layout, entry_bytes
from raypool.router.policy.affinity import Affinity, Assignment, PromptOutline
from raypool.router.policy.blame import Abandoned
from raypool.router.policy.clients import OPERATOR
from raypool.router.store import Store
from raypool.runtime.calls import fetch


class EngineAssignments:
    """Chooses each request's engine. The router does so because it hears from every front end."""

    def __init__(self, affinity: Affinity, is_evicted: Callable[[Key], bool]) -> None:
        self._affinity, self._is_evicted = affinity, is_evicted
        self._abandoned = Abandoned()

    async def assign(
        self, engines: Sequence[int], prompt: PromptOutline, fingerprint: str | None
    ) -> AsyncGenerator[Assignment, None]:
        """Yield a request's engine. The request counts as load there until the stream closes.

        Of the items that the engine misses, only those that the pool has evicted too are named.
        """
        only = self._abandoned.engine_of(fingerprint, time.monotonic()) if fingerprint else None
        with self._affinity.assigned(engines if only is None else [only], prompt) as assignment:
            evicted = tuple(filter(self._is_evicted, assignment.missing))
            yield assignment._replace(is_confined=only is not None, missing=evicted)
            await asyncio.Event().wait()

    async def note_abandoned(self, fingerprint: str, engine: int) -> None:
        """Confine a request whose client has left to its engine, which it may have hung."""
        self._abandoned.add(fingerprint, engine, time.monotonic())

    async def absolve(self, fingerprint: str) -> None:
        """Undo `note_abandoned`, so that the request may run on any engine again."""
        self._abandoned.discard(fingerprint)


class ClientRecords:
    """Knows clients' uuids, the tensors that they were given, and which client sent which item."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def remember_rendered(self, origins: Mapping[Key, tuple[Key, Layout]]) -> None:
        """Record the item that each set of tensors came from, in case a client sends them back."""
        for tensors, (key, layout) in origins.items():
            self._store.rendered.put(tensors, (key, layout), entry_bytes(layout))

    async def origin(self, tensors: Key, sender: str | None) -> tuple[Key, Layout] | None:
        """The item that these tensors were rendered from, if the sender may know of that item."""
        found = self._store.rendered.use(tensors)
        return found if found and self._store.senders.knows(sender or OPERATOR, found[0]) else None

    async def note_names(self, names: Sequence[tuple[str, Key, int]]) -> set[Key]:
        """Record each uuid's name, given with its file's key and size.

        Returns the keys of the files that the caller should send to `keep`.
        """
        for name, key, _ in names:
            self._store.named.note(name, key)
        return {key for _, key, nbytes in names if self._store.named.wants(key, nbytes)}

    async def keep(self, images: Sequence[KeyedFile]) -> None:
        """Cache files that have a uuid.

        Each is copied, because a Ray object dies with the front end that put it in the store.
        """
        for image in images:
            if isinstance(image.file, ObjectRef):
                own = await asyncio.to_thread(ray.put, await fetch(image.file))
                image = replace(image, file=own)
            self._store.named.keep(image)

    async def find_named(self, names: Sequence[str]) -> list[KeyedFile | BadRequestError]:
        return [*map(self._store.named.find, names)]

    async def note_sender(self, sender: str, keys: Sequence[Key]) -> None:
        for key in keys:
            self._store.senders.note(sender, key)

    async def unknown_to(self, sender: str, keys: Sequence[Key]) -> list[Key]:
        """The keys that this sender may not use without sending their files."""
        return [key for key in keys if not self._store.senders.knows(sender, key)]

    async def note_copies(self, sender: str, copies: Mapping[Key, str]) -> set[Key]:
        """Record that the sender got these embeddings. Returns the keys that it knew already."""
        senders = self._store.senders
        known = {key for key, copy in copies.items() if senders.knows(sender, key, copy)}
        for key, copy in copies.items():
            senders.note(sender, key, copy)
        return known
