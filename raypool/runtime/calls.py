"""One stream out of several sources."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Merged(Generic[T]):
    """Its sources run whether or not anybody reads. A failure of any ends them all."""

    def __init__(self) -> None:
        self._items: asyncio.Queue[tuple[T] | asyncio.Task[None]] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    def watch(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run this too, for as long as the stream lasts."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._items.put_nowait)
        return task

    async def of(
        self, main: AsyncGenerator[T, None], *others: AsyncGenerator[T, None]
    ) -> AsyncGenerator[T, None]:
        """What any of them yields, until the first ends."""
        last, *_ = [self.watch(self._pump(stream)) for stream in (main, *others)]
        try:
            while True:
                if isinstance(item := await self._items.get(), tuple):
                    yield item[0]
                    continue
                self._tasks.remove(item)
                item.result()
                if item is last:
                    return
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _pump(self, stream: AsyncGenerator[T, None]) -> None:
        async with aclosing(stream):
            async for item in stream:
                self._items.put_nowait((item,))
