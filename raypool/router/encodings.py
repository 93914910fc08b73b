"""Turns an item into work for the encoders, and puts its embeddings together from the pieces."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, TypeAlias

from raypool.errors import RaypoolError, StaleError
from raypool.protocol.media import Encoded, Key, Prepared, Reuse
from raypool.router.policy.packing import Turn
from raypool.router.work_queue import resolved
from raypool.router.workers import Piece, Workers

Encoding: TypeAlias = asyncio.Task[Encoded | RaypoolError]
OLD_TOWER = "the tower has changed since the image was encoded"


class Encodings:
    """Gets an item's embeddings from the cache, an engine that has begun it, or the encoders."""

    def __init__(self, workers: Workers) -> None:
        self._store, self._meter = workers.store, workers.meter
        self._queue, self._engines = workers.encoding, workers.engines

    def reuse(self, image: Prepared) -> Reuse:
        """Whether the item is cached, is being encoded, or would have to be encoded."""
        cached = self._store.rows.lru
        if image.key not in cached and image.key in self._engines:
            return "joined"
        keys = self._pieces(image)
        if any(map(self._is_new, keys)):
            return "encoded"
        return "cached" if all(key in cached for key in keys) else "joined"

    def take_turn(self, images: Sequence[Prepared], priority: int) -> Turn:
        return self._queue.packer.take_turn(sum(len(i.tiles) or 1 for i in images), priority)

    def promote(self, image: Prepared, turn: Turn) -> None:
        """Move the item's queued pieces forward, if this turn has a better priority."""
        for key in self._pieces(image):
            self._queue.packer.promote(key, turn)

    def start(self, image: Prepared, turn: Turn) -> Encoding:
        """Queue the pieces of an item that the cache lacks. Cancelling the task withdraws them."""
        if begun := self._engines.rows(image.key):
            return asyncio.create_task(self._join_engine(begun, image, turn))
        self._engines.take_back(image.key)
        keys, waiters = self._pieces(image), []
        first = next((index for index, key in enumerate(keys) if self._is_new(key)), None)
        equal = [image.layout.cost // len(keys)] * len(keys)
        costs = image.tile_costs if image.tile_costs and len(keys) > 1 else equal
        for index, key in enumerate(keys):
            share = costs[index], image.nbytes // len(keys)
            piece, cached = Piece(image, index, index == first), self._store.rows.use(key)
            self._meter.count("rows_saved", costs[index] * bool(cached))
            waiters.append(
                resolved(cached) if cached else self._queue.submit(key, piece, *share, turn)
            )
        # Dispatch on the next turn of the loop, so that items that arrive together share batches.
        asyncio.get_running_loop().call_soon(self._queue.dispatch)
        assembling = asyncio.create_task(self._assemble(image, waiters))
        assembling.add_done_callback(lambda _: [waiter.cancel() for waiter in waiters])
        return assembling

    async def _join_engine(
        self, begun: Awaitable[Encoded | None], image: Prepared, turn: Turn
    ) -> Encoded | RaypoolError:
        return await begun or await self.start(image, turn)

    async def _assemble(self, image: Prepared, waiters: list[Any]) -> Encoded | RaypoolError:
        pieces, store = [await waiter for waiter in waiters], self._store
        if failure := next((piece for piece in pieces if isinstance(piece, RaypoolError)), None):
            return failure
        if any(piece.tower != store.tower for piece in pieces):
            return StaleError(OLD_TOWER)
        store.note_encoded(image.key, image.layout)
        if len(pieces) == 1:
            return pieces[0]
        rows = tuple(piece.rows[0] for piece in pieces)
        whole = Encoded(image.key, image.layout, rows, image.tiles, store.tower)
        if image.is_kept:
            store.rows.put_tiled(whole)
        return whole

    def _is_new(self, key: Key) -> bool:
        return key not in self._store.rows.lru and key not in self._queue.in_flight

    def _pieces(self, image: Prepared) -> tuple[Key, ...]:
        """The keys that an item's embeddings are cached under: its tiles' keys, or its own.

        An item that is cached under its own key needs no tiles. A preloaded item has none.
        """
        is_tiled = image.tiles and image.key not in self._store.rows.lru
        return image.tiles if is_tiled else (image.key,)
