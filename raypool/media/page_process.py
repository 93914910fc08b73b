"""Draws the pages of requests' documents in a child process, within limits on memory and time.

Nothing in a PDF tells what it will cost: a few kilobytes can inflate to gigabytes, or draw for
hours. PDFium cannot be interrupted, so the process that runs it is ended instead.
"""

import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import psutil

from raypool.config import MediaConfig
from raypool.errors import BadRequestError, RaypoolError, as_raypool_error
from raypool.media.decode import limit_pillow
from raypool.media.pages import request_page

_WATCH_EVERY_S = 0.02
_MAX_IDLE_SHARE = 0.25
"""A child that keeps more of the limit than this after a page is replaced."""


class PageProcess:
    """The child starts with the first page, and ends with its parent. It serves one thread."""

    def __init__(self, limits: MediaConfig, timeout_s: float) -> None:
        self._limits, self._timeout_s = limits, timeout_s
        self._child: _Child | None = None

    def draw(self, file: bytes, number: int) -> tuple[bytes, int]:
        """As `request_page`."""
        if self._child is None or self._child.process.poll() is not None:
            self._child = _Child()
        child, limit = self._child, self._limits.max_page_memory
        try:
            child.connection.send((file, number, self._limits, self._timeout_s))
            while not child.connection.poll(_WATCH_EVERY_S):
                if child.memory_bytes() > limit:
                    self.close()
                    cause = f"more than media.max_page_memory ({limit.human_readable()})"
                    raise BadRequestError(f"page {number}: drawing it takes {cause}")
            result = child.connection.recv()
        except (EOFError, ConnectionError):
            raise self._cause_of_death(child.process.wait(), number) from None
        if child.memory_bytes() > _MAX_IDLE_SHARE * limit:
            self.close()
        if isinstance(result, RaypoolError):
            raise result
        return result

    def close(self) -> None:
        if self._child is not None:
            self._child.process.kill()
            self._child.process.wait()

    def _cause_of_death(self, status: int, number: int) -> RaypoolError:
        if status == -signal.SIGALRM:
            limit = f"{self._timeout_s:g} s, which is half of recovery.stuck_after_s"
            return BadRequestError(f"page {number}: drawing it takes more than {limit}")
        return RaypoolError(f"page {number}: the process that drew it died, with status {status}")


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()])

    def memory_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            used = psutil.Process(self.process.pid).memory_info()
            return used.rss - used.shared
        return 0


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C drains, so a page must still be drawn
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_draw_in_time(*connection.recv()))


def _draw_in_time(
    file: bytes, number: int, limits: MediaConfig, timeout_s: float
) -> tuple[bytes, int] | RaypoolError:
    limit_pillow(limits.max_image_pixels)
    signal.setitimer(signal.ITIMER_REAL, timeout_s)  # which ends this process, even as an orphan
    try:
        return request_page(file, number, limits)
    except Exception as error:
        return as_raypool_error(error)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
