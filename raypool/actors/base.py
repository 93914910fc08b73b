"""What all of the pool's actors share."""

import asyncio
import gc
import os
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError, TaskCancelledError

from raypool.config import Config
from raypool.errors import RaypoolError, UnavailableError, describe
from raypool.types import Process, Resolved

T = TypeVar("T")


def collect_garbage_less() -> None:
    """At the default threshold, collections take a third of the time to import vLLM."""
    gc.set_threshold(50_000)


class Actor:
    """Async, with all blocking work on one thread, so a busy actor still reports its status."""

    def __init__(self) -> None:
        collect_garbage_less()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=type(self).__name__)

    async def _on_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)

    async def process(self) -> Process:
        gpus = tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        return Process(os.getpid(), ray.get_runtime_context().get_node_id(), gpus)

    async def preload(self, module: str) -> None:
        """Lets every actor import its libraries at once, while one of them reads the model."""
        await self._on_thread(import_module, module)

    async def resolve(self, config: Config) -> Resolved:
        def resolve() -> Resolved:
            from raypool.engine.identity import resolve

            return resolve(config)

        return await self._on_thread(resolve)

    async def status(self) -> dict[str, Any]:
        return {}

    async def close(self) -> None:
        """Called before the actor is killed, to end its child processes in order."""


def unwrap(error: RayError, role: str) -> RaypoolError:
    """The error that the actor raised, or one that says that it is gone."""
    if isinstance(error, RayTaskError):
        cause = error.cause
        return cause if isinstance(cause, RaypoolError) else RaypoolError(describe(cause))
    if isinstance(error, TaskCancelledError):
        return UnavailableError(f"the {role}'s work was cancelled")
    return UnavailableError(f"the {role} is unavailable: {str(error).splitlines()[0]}")


async def call(ref: Awaitable[Any], role: str) -> Any:
    """Await an actor's call, and cancel it if the caller is cancelled."""
    try:
        return await ref
    except asyncio.CancelledError:
        # Not recursively: the calls that it made may be serving other requests.
        ray.cancel(ref, recursive=False)
        raise
    except RayError as error:
        raise unwrap(error, role) from None


async def fetch(ref: Awaitable[Any]) -> Any:
    """An object from the store."""
    try:
        return await ref
    except RayError as error:
        raise unwrap(error, "cached object") from None


async def gather_or_cancel(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
