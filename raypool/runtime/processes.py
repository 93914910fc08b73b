"""The operating system's processes: how much memory they take, and ending with their parents."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

_CHECK_EVERY_S = 0.5
_inherited_bytes: dict[int, int] = {}


def die_with_parent() -> None:
    """A killed actor cannot stop its children, and an orphan would keep its GPU."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_CHECK_EVERY_S)
        for process in (*psutil.Process().children(recursive=True), psutil.Process()):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    threading.Thread(target=watch, name="orphan-watch", daemon=True).start()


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
