"""Plain Ray calls with raypool's errors, and ways to await several calls or streams at once."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, Generic, TypeVar, TypeVarTuple

import ray
from ray.actor import ActorHandle
from ray.exceptions import ObjectLostError, RayError, RayTaskError, TaskCancelledError

from raypool.errors import DiedError, LostError, RaypoolError, UnavailableError, as_raypool_error
from raypool.runtime.private import has_died_on_a_living_node

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Merged(Generic[T]):
    """Merges several async streams into one.

    The streams run whether or not anybody reads, and a failure of any stream ends them all.
    """

    def __init__(self) -> None:
        self._items: asyncio.Queue[tuple[T] | asyncio.Task[None]] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    def watch(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a coroutine alongside the streams, for as long as the merged stream lasts."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._items.put_nowait)
        return task

    async def of(
        self, main: AsyncGenerator[T, None], *others: AsyncGenerator[T, None]
    ) -> AsyncGenerator[T, None]:
        """Yield what any of the streams yields, until `main` ends."""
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


def unwrap(error: RayError, role: str) -> RaypoolError:
    """Convert Ray's error to the one that the actor raised, or to one that says what was lost."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, ObjectLostError):  # with its node or with its owner
        lost = LostError(f"an object that the {role} needs was lost")
        lost.object_id = cause.object_ref_hex
        return lost
    if isinstance(error, RayTaskError):
        return as_raypool_error(cause)
    if isinstance(error, TaskCancelledError):
        return UnavailableError(f"the {role}'s work was cancelled")
    message = f"the {role} is unavailable: {str(error).splitlines()[0]}"
    if role == "router":
        return LostError(message)
    return DiedError(message) if has_died_on_a_living_node(error) else UnavailableError(message)


async def call(ref: Awaitable[Any], role: str) -> Any:
    """Await an actor's call, and cancel it if the caller is cancelled."""
    try:
        return await ref
    except asyncio.CancelledError:
        # The cancellation is not recursive, as the actor's own calls may serve other requests.
        ray.cancel(ref, recursive=False)
        raise
    except RayError as error:
        raise unwrap(error, role) from None


def submit(
    actor: ActorHandle, method: Callable[[Any, *Args], Awaitable[object]], *args: *Args
) -> ray.ObjectRef:
    """Start a call of an actor's method. Unlike Ray's own form, it can be type-checked."""
    return getattr(actor, method.__name__).remote(*args)


async def fetch(ref: Awaitable[Any]) -> Any:
    """Get an object from Ray's object store, with raypool's errors."""
    try:
        return await ref
    except RayError as error:
        raise unwrap(error, "request") from None


async def gather_or_cancel(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
