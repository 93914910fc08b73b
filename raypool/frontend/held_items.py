"""The pixels and embeddings that one prompt keeps alive in the object store."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from ray import ObjectRef

from raypool.errors import LostError, RaypoolError
from raypool.frontend.item_files import ItemFiles
from raypool.frontend.pool_client import PoolClient
from raypool.protocol.media import Encoded, Key, Need, Prepared, Purpose
from raypool.router.client import OnSent
from raypool.runtime.calls import fetch

T = TypeVar("T")


class HeldItems:
    """Holds refs to a prompt's pixels and embeddings, and has pixels made from its files.

    Pixels are held until the router has queued them. An item that came as a key without a file is
    held throughout, as it cannot be made again.
    """

    def __init__(self, pool: PoolClient, files: ItemFiles, priority: int) -> None:
        self._pool, self._files, self._priority = pool, files, priority
        self._items: dict[Key, Encoded | Prepared] = {}
        self.made_bytes = 0
        """The size of all the pixels that `prepare` has returned, in the object store."""

    def get(self, key: Key) -> Encoded | Prepared | None:
        return self._items.get(key)

    @property
    def prepared(self) -> dict[Key, Prepared]:
        """The items that are held as pixels."""
        return {key: item for key, item in self._items.items() if isinstance(item, Prepared)}

    def hold(self, items: Iterable[Any]) -> None:
        """Hold those of `prepare`'s results that have refs, and not just a layout."""
        self._items |= {item.key: item for item in items if isinstance(item, Encoded | Prepared)}

    def drop(self, key: Key) -> None:
        self._items.pop(key, None)

    def drop_all(self) -> None:
        self._items.clear()

    def drop_pixels(self) -> None:
        """Stop holding the pixels that can be made again from a file."""
        for key in filter(self._files.has_content, self.prepared):
            self.drop(key)

    async def forget(self, refs: dict[Key, ObjectRef]) -> None:
        """Drop the items whose objects are lost, here and in the router."""
        for key in refs:
            self.drop(key)
        with contextlib.suppress(LostError):  # a new router has nothing to forget
            await self._pool.router.forget(refs)

    async def prepare(
        self,
        keys: Sequence[Key],
        need: Need,
        purpose: Purpose,
        max_cost: float | None = None,
        on_sent: OnSent | None = None,
    ) -> Any:
        """Have the pool prepare these items. An error names its item."""
        files = [self._files.by_key[key] for key in keys]
        router = self._pool.router
        items = await router.prepare(files, need, purpose, max_cost, on_sent, self._priority)
        self.made_bytes += sum(item.nbytes for item in items if isinstance(item, Prepared))
        for key, item in zip(keys, items, strict=True):
            if isinstance(item, RaypoolError):
                raise self._files.about(key, item)
        return items

    def tensor_bytes(self, keys: Sequence[Key]) -> int:
        """The size of the processor's tensors, for items whose pixels have not been dropped."""
        items = (self._items[key] for key in keys)
        return sum(item.whole_bytes for item in items if isinstance(item, Prepared))

    async def fetch_pixels(self, keys: Sequence[Key]) -> list[Any]:
        """Fetch these items' pixels from the object store."""
        return [await self.use_pixels(key, lambda item: fetch(item.pixels)) for key in keys]

    async def use_pixels(self, key: Key, using: Callable[[Prepared], Awaitable[T]]) -> T:
        """Call `using` with an item's pixels, and again with new ones if they are lost."""

        async def attempt() -> T:
            if not isinstance(item := self.get(key), Prepared):
                await self._files.find(self._pool.router)
                (item,) = await self.prepare([key], "pixels", "rebuild")
            try:
                return await using(item)
            except LostError:
                await self.forget({key: item.pixels})
                raise

        return await self._pool.retry(attempt, "the pixels")
