"""Keeps a request from being answered if the engine's own tower has spoiled one of its items.

vLLM does not look at its tower's output, and the language model runs while a rank checks it. So
the engine's actor holds a request's first output until the verdicts on its items have come.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from raypool.lru import LruCache
from raypool.protocol.engine import SpoiledItem
from raypool.protocol.media import Key
from raypool.runtime.streams import Send

_REMEMBERED_ITEMS = 100_000


class Verdicts:
    """Follows the rank's checks, and tells every request that has a spoiled item.

    vLLM's caches keep the spoiled embeddings and what was computed from them. So later requests
    with that item fail too, until those caches are cleared.
    """

    def __init__(self, updates: Callable[[], int]) -> None:
        """`updates` counts weight updates, each of which clears vLLM's caches."""
        self._updates = updates
        self._awaited: dict[int, tuple[Key, int]] = {}
        """By ticket: each begun item without a verdict, and the updates before it was begun."""
        self._spoiled = LruCache[int](_REMEMBERED_ITEMS)
        self._requests: dict[Send, Sequence[Key]] = {}
        self._changed = asyncio.Event()

    @contextmanager
    def watching(self, keys: Sequence[Key], send: Send) -> Iterator[None]:
        """During the block, `send` a `SpoiledItem` if one of these items is spoiled."""
        for key in keys:
            if self._spoiled.use(key) == self._updates():
                send(SpoiledItem(key))
        self._requests[send] = keys
        try:
            yield
        finally:
            del self._requests[send]

    async def wait_for(self, keys: Sequence[Key]) -> None:
        """Call this with a request's first output, which comes a whole step after `expect`."""
        while any(key in keys for key, _ in self._awaited.values()):
            self._changed.clear()
            await self._changed.wait()

    def forget(self) -> None:
        """Call this once vLLM's prefix cache and encoder cache are both empty."""
        self._spoiled.clear()

    def expect(self, ticket: int, key: Key) -> None:
        self._awaited[ticket] = key, self._updates()

    def give(self, ticket: int, is_sound: bool) -> None:
        key, updates = self._awaited.pop(ticket)
        if not is_sound and updates == self._updates():
            self._spoil(key)
        self._changed.set()

    def _spoil(self, key: Key) -> None:
        self._spoiled.put(key, self._updates(), 1)
        for send, keys in self._requests.items():
            if key in keys:
                send(SpoiledItem(key))
