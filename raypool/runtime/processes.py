"""Ends a child process with its parent, however the parent went."""

import os
import threading
import time
from contextlib import suppress

import psutil

_CHECK_EVERY_S = 0.5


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
