"""Keeps a request from being answered if the engine's own tower has spoiled one of its items.

vLLM does not look at its tower's output, and the language model runs while a rank checks it. So
the engine's actor holds a request's first output until the verdicts on its items have come.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from raypool.engine.vllm.core_messages import Begun, CoreSocket, Message, Saved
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

    def __init__(self, core: CoreSocket, updates: Callable[[], int]) -> None:
        """`updates` counts weight updates, each of which clears vLLM's caches."""
        self._updates = updates
        self._awaited: dict[int, tuple[Key, int]] = {}
        """By ticket: each begun item without a verdict, and the updates before it was begun."""
        self._early: dict[int, bool] = {}
        """By ticket: the verdicts that overtook the scheduler's message."""
        self._spoiled = LruCache[int](_REMEMBERED_ITEMS)
        self._requests: dict[Send, Sequence[Key]] = {}
        self._changed = asyncio.Event()
        core.listeners.append(self._hear)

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
        """Call this with a request's first output, which comes a whole step after any `Begun`."""
        while any(key in keys for key, _ in self._awaited.values()):
            self._changed.clear()
            await self._changed.wait()

    def forget(self) -> None:
        """Call this once vLLM's prefix cache and encoder cache are both empty."""
        self._spoiled.clear()

    def _hear(self, message: Message) -> None:
        match message:
            case Begun(ticket, _, key):
                self._awaited[ticket] = key, self._updates()
            case Saved(ticket, is_sound):
                self._early[ticket] = is_sound
            case _:
                return
        if ticket in self._awaited and ticket in self._early:
            key, updates = self._awaited.pop(ticket)
            if not self._early.pop(ticket) and updates == self._updates():
                self._spoil(key)
            self._changed.set()

    def _spoil(self, key: Key) -> None:
        self._spoiled.put(key, self._updates(), 1)
        for send, keys in self._requests.items():
            if key in keys:
                send(SpoiledItem(key))
