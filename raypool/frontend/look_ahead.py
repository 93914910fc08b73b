"""Asks the router for cached embeddings while the prompt is still on its way to its engine.

Only the engine knows what it lacks. But its prefix cache cannot cover an item that follows another
text than last time, so such an item is likely to be asked for.
"""

import asyncio
from collections.abc import Sequence
from contextvars import Context

from raypool.errors import RaypoolError
from raypool.lru import LruCache
from raypool.protocol.engine import Generation
from raypool.protocol.media import Encoded, Key
from raypool.router.client import RouterClient
from raypool.router.router import Router

_REMEMBERED_ITEMS, _MOST_AHEAD = 100_000, 4
_HELD_S = 1
"""A ref keeps evicted embeddings alive, so a request that waits in a queue lets go of it."""


class Positions:
    """Remembers what came before each item when this front end last sent it to an engine."""

    def __init__(self) -> None:
        self._prefixes = LruCache[int](_REMEMBERED_ITEMS)

    def moved(self, generation: Generation) -> list[Key]:
        """Return the first few items that were sent before, and have another prefix now."""
        tokens, keys, salt = generation.prefix
        prefix, end, moved = hash(salt), 0, []
        for offset, length in generation.spans:
            key = keys[offset]
            prefix, end = hash((prefix, *tokens[end:offset], key)), offset + length
            if self._prefixes.peek(key) not in (None, prefix):
                moved.append(key)
            self._prefixes.put(key, prefix, 1)
        return moved[:_MOST_AHEAD]


class LookAhead:
    """One request's early call for the embeddings of some of its items."""

    def __init__(self, router: RouterClient, keys: Sequence[Key]) -> None:
        self._keys = set(keys)
        self._found: dict[Key, Encoded] = {}
        self._asking = asyncio.create_task(self._ask(router, keys), context=Context())

    async def _ask(self, router: RouterClient, keys: Sequence[Key]) -> None:
        try:
            self._found = await router.channel.call(Router.cached, keys)
        except RaypoolError:  # the request will meet this error again, if it needs the router
            return
        asyncio.get_running_loop().call_later(_HELD_S, self._found.clear, context=Context())

    async def take(self, key: Key) -> Encoded | None:
        """The item's embeddings, if the router had them. Each item is given out only once."""
        if key in self._keys:
            await asyncio.wait([self._asking])
        return self._found.pop(key, None)

    def close(self) -> None:
        self._asking.cancel()
        self._found.clear()
