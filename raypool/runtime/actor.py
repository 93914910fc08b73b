"""The base class of the pool's actors, and helpers for their processes."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import psutil
import ray
from prometheus_client import GC_COLLECTOR, PLATFORM_COLLECTOR, PROCESS_COLLECTOR, Metric

from raypool.protocol.status import ActorStatus, Process
from raypool.runtime.calls import call
from raypool.runtime.garbage import collect_garbage_less
from raypool.runtime.private import object_store_addresses
from raypool.runtime.processes import keep_freed_memory, own_bytes

T = TypeVar("T")
BEHIND_TOKENS = 5
"""The niceness of work on media. On a contended core, it gets a third of the time of a thread that
makes or delivers tokens, so it delays them little and still never starves."""
_MADV_POPULATE_WRITE = 23
_MAPPED_AT_ONCE_BYTES = 16 << 20


class Actor:
    """The base class of the pool's actors.

    An actor is async and does its blocking work on one thread, so it can report its status while it
    is busy.
    """

    niceness = 0
    """How far the priority of the blocking work is below the event loop's."""

    def __init__(self) -> None:
        collect_garbage_less()
        self._thread = self._new_thread(type(self).__name__)
        self._busy_since: dict[int, float] = {}  # by thread

    def _new_thread(self, name: str) -> ThreadPoolExecutor:
        # On Linux, `nice` applies to the calling thread, and to the threads that it starts.
        return ThreadPoolExecutor(1, name, os.nice, (self.niceness,))

    async def _on_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, self._watched, work, *args
        )

    def _watched(self, work: Callable[..., T], *args: Any) -> T:
        """Run the work, and let `status` report how long it has been running."""
        self._next_step()
        try:
            return work(*args)
        except StopIteration as error:
            # A future cannot carry this error, so the caller would wait for ever.
            raise RuntimeError("an iterator was empty") from error
        finally:
            del self._busy_since[threading.get_ident()]

    def _next_step(self) -> None:
        """Restart the busy timer. Long work calls this as it goes, so as not to look stuck."""
        self._busy_since[threading.get_ident()] = time.monotonic()

    async def start(self, *args: Any, **kwargs: Any) -> Any:
        """Load what the actor needs. Each role has arguments and a report of its own."""

    async def map_store(self, nbytes: int) -> None:
        """Spare requests the cost of new pages, on the heap and in this much of the store."""
        keep_freed_memory()
        await asyncio.to_thread(_map_store, nbytes)

    async def process(self) -> Process:
        gpus = tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        return Process(os.getpid(), ray.get_runtime_context().get_node_id(), gpus)

    async def status(self) -> ActorStatus:
        """The supervisor asks for this once a second, and replaces the actor if it raises."""
        now = time.monotonic()
        busy_s = round(now - min([now, *self._busy_since.values()]), 1)
        return {"busy_s": busy_s, "memory_bytes": own_bytes([psutil.Process()])}

    async def process_metrics(self) -> list[Metric]:
        """Prometheus's usual metrics of a Python process."""
        collectors = PROCESS_COLLECTOR, PLATFORM_COLLECTOR, GC_COLLECTOR
        return [family for collector in collectors for family in collector.collect()]

    async def close(self) -> None:
        """Called before the actor is killed, to end its child processes in order."""


def _map_store(nbytes: int) -> None:
    """Fault in the start of the object store for writing. No byte changes."""
    advise, pages = ctypes.CDLL(None).madvise, (object_store_addresses() or range(0))[:nbytes]
    # In pieces, as the process can map no other memory during a call.
    for start in pages[::_MAPPED_AT_ONCE_BYTES]:
        length = min(_MAPPED_AT_ONCE_BYTES, pages.stop - start)
        if advise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_POPULATE_WRITE):
            return  # the kernel is older than 5.14, or /dev/shm is full


def stopwatch(work: Callable[..., T], *args: Any) -> tuple[T, float]:
    began = time.perf_counter()
    return work(*args), time.perf_counter() - began


async def kill_process(process: Process) -> None:
    """Kill a process from a task on its node, as `ray.kill` misses one that Ray cannot reach."""
    task = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": process.node})
    await call(task(_kill).remote(process.pid), "node")


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
