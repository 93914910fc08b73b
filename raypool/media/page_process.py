"""Draws the pages of documents in a child process, within limits on memory and time.

Nothing in a PDF tells what it will cost: a few kilobytes can inflate to gigabytes, or draw for
hours. PDFium cannot be interrupted, so the process that runs it is ended instead.
"""

import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

from raypool.config import MediaConfig
from raypool.errors import BadRequestError, RaypoolError, as_raypool_error
from raypool.media.decode import limit_pillow
from raypool.runtime.processes import own_bytes

T = TypeVar("T")
_WATCH_EVERY_S = 0.02
_MAX_IDLE_SHARE = 0.25
"""A child process is replaced if it still holds more than this share of the limit after a page."""


class PageProcess:
    """A child process that draws pages, for one thread at a time.

    The child starts when the first page is drawn, and ends with its parent.
    """

    def __init__(self) -> None:
        self._child: _Child | None = None
        self._turn = threading.Lock()

    def run(self, draw: Callable[[], T], limits: MediaConfig) -> T:
        """Call `draw` in the child process, and return its result. `draw` must be picklable."""
        with self._turn:
            if self._child is None or self._child.process.poll() is not None:
                self._child = _Child()
            result = self._child.ask(draw, limits)
        if isinstance(result, RaypoolError):
            raise result
        return result


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()])

    def ask(self, draw: Callable[[], T], limits: MediaConfig) -> T | RaypoolError:
        limit = limits.max_page_memory
        try:
            self.connection.send((draw, limits))
            while not self.connection.poll(_WATCH_EVERY_S):
                if self._memory_bytes() > limit:
                    self._end()
                    return _too_costly(f"media.max_page_memory ({limit.human_readable()})")
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            if (status := self.process.wait()) == -signal.SIGALRM:
                return _too_costly(f"media.page_timeout_s ({limits.page_timeout_s:g})")
            return RaypoolError(f"the process that drew a page died, with status {status}")
        if self._memory_bytes() > _MAX_IDLE_SHARE * limit:
            self._end()
        return result

    def _end(self) -> None:
        self.process.kill()
        self.process.wait()

    def _memory_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return own_bytes([psutil.Process(self.process.pid)])
        return 0


def _too_costly(limit: str) -> BadRequestError:
    return BadRequestError(f"drawing a page takes more than {limit}")


def _serve(connection: Connection) -> None:
    # After Ctrl-C the pool finishes its open requests, which may still need pages drawn.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_draw_in_time(*connection.recv()))


def _draw_in_time(draw: Callable[[], T], limits: MediaConfig) -> T | RaypoolError:
    limit_pillow(limits.max_image_pixels)
    # The alarm ends this process even if its parent has died.
    signal.setitimer(signal.ITIMER_REAL, limits.page_timeout_s)
    try:
        return draw()
    except Exception as error:
        return as_raypool_error(error)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
