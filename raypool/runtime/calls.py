"""Plain Ray calls with raypool's errors, and ways to run several calls at once."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context
from typing import Any, TypeVar, TypeVarTuple

import ray
from ray.actor import ActorHandle
from ray.exceptions import ObjectLostError, RayError, RayTaskError, TaskCancelledError

from raypool.errors import DiedError, LostError, RaypoolError, UnavailableError, as_raypool_error
from raypool.runtime.private import has_died_on_a_living_node

T = TypeVar("T")
Args = TypeVarTuple("Args")
_detached: set[asyncio.Task[None]] = set()
"""Keeps the tasks of `detach` alive, as an event loop holds its tasks only weakly."""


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
    # A dead actor cannot say which call killed it, so any of them may have.
    return DiedError(message, "possible" if has_died_on_a_living_node(error) else None)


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


def detach(work: Coroutine[Any, Any, None]) -> None:
    """Run work that nobody awaits. Its context is empty, so that it keeps no request alive."""
    _detached.add(task := asyncio.create_task(work, context=Context()))
    task.add_done_callback(_detached.discard)


async def gather_or_cancel(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@contextmanager
def background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Run an event loop on its own thread. Leaving the block cancels the loop's tasks."""
    started: Future[asyncio.AbstractEventLoop] = Future()
    stop = asyncio.Event()

    async def run() -> None:
        started.set_result(asyncio.get_running_loop())
        await stop.wait()

    thread = threading.Thread(target=asyncio.run, args=[run()], name="raypool", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        started.result().call_soon_threadsafe(stop.set)
        thread.join()
