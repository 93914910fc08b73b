"""What all of the pool's actors share, and plain Ray calls to them."""

import asyncio
import gc
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import psutil
import ray
from ray.exceptions import ObjectLostError, RayError, RayTaskError, TaskCancelledError

from raypool.errors import DiedError, LostError, RaypoolError, UnavailableError, as_raypool_error
from raypool.runtime.private import has_died_on_a_living_node
from raypool.types import Process

T = TypeVar("T")
_inherited_bytes: dict[int, int] = {}


def collect_garbage_less() -> None:
    """At the default threshold, collections take a third of the time to import vLLM."""
    gc.set_threshold(50_000)


class Actor:
    """Async, with all blocking work on one thread, so a busy actor still reports its status."""

    def __init__(self) -> None:
        collect_garbage_less()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=type(self).__name__)
        self._busy_since: dict[int, float] = {}  # by thread

    async def _on_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, self._watched, work, *args
        )

    def _watched(self, work: Callable[..., T], *args: Any) -> T:
        """`status` reports how long it has been running."""
        self._next_step()
        try:
            return work(*args)
        finally:
            del self._busy_since[threading.get_ident()]

    def _next_step(self) -> None:
        """Long work that calls this as it goes on is not taken for stuck."""
        self._busy_since[threading.get_ident()] = time.monotonic()

    async def process(self) -> Process:
        gpus = tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        return Process(os.getpid(), ray.get_runtime_context().get_node_id(), gpus)

    async def status(self) -> dict[str, Any]:
        """`busy_s` is the age of the step in progress, which shows a stuck actor."""
        now = time.monotonic()
        busy_s = round(now - min([now, *self._busy_since.values()]), 1)
        return {"busy_s": busy_s, "memory_bytes": own_bytes([psutil.Process()])}

    async def close(self) -> None:
        """Called before the actor is killed, to end its child processes in order."""


def own_bytes(processes: Iterable[psutil.Process]) -> int:
    """Their memory, without the object store's pages, the libraries' and the fork server's."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += (used := process.memory_info()).rss - used.shared
            total -= _inherited_bytes.get(process.pid, 0)
    return max(total, 0)


def forget_inherited_memory() -> None:
    """In a process that has just been forked."""
    _inherited_bytes[os.getpid()] = own_bytes([psutil.Process()])


def stopwatch(work: Callable[..., T], *args: Any) -> tuple[T, float]:
    began = time.perf_counter()
    return work(*args), time.perf_counter() - began


def unwrap(error: RayError, role: str) -> RaypoolError:
    """The error that the actor raised, or one that says that it is gone."""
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
        # Not recursively: the calls that it made may be serving other requests.
        ray.cancel(ref, recursive=False)
        raise
    except RayError as error:
        raise unwrap(error, role) from None


async def kill_process(process: Process) -> None:
    """From a task on its node. `ray.kill` leaves a process alone that Ray cannot connect to."""
    task = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": process.node})
    await call(task(_kill).remote(process.pid), "node")


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


async def fetch(ref: Awaitable[Any]) -> Any:
    """An object from the store."""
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
