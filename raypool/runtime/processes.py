"""The operating system's processes: the memory that they take, and ending with their parents."""

import ctypes
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

_CHECK_EVERY_S = 0.5
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD. The last is at its maximum.
_MALLOC_OPTIONS = {-1: 128 << 20, -2: 64 << 20, -3: 32 << 20}
_inherited_bytes: dict[int, int] = {}


def die_with_parent() -> None:
    """Kill this process and its children when its parent dies.

    A killed actor cannot stop its children, and an orphan would keep its GPU.
    """
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_CHECK_EVERY_S)
        for process in (*psutil.Process().children(recursive=True), psutil.Process()):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    threading.Thread(target=watch, name="orphan-watch", daemon=True).start()


def keep_freed_memory() -> None:
    """Have malloc keep some freed memory, so that the next image's buffers need no new pages.

    The kernel takes longer to provide a new page than a program takes to fill it.
    """
    for option, nbytes in _MALLOC_OPTIONS.items():
        ctypes.CDLL(None).mallopt(option, nbytes)


def own_bytes(processes: Iterable[psutil.Process]) -> int:
    """The processes' memory, without the pages of the object store, libraries and fork server."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += (used := process.memory_info()).rss - used.shared
            total -= _inherited_bytes.get(process.pid, 0)
    return max(total, 0)


def forget_inherited_memory() -> None:
    """Leave the parent's memory out of `own_bytes`. Call this right after a fork."""
    _inherited_bytes[os.getpid()] = own_bytes([psutil.Process()])
