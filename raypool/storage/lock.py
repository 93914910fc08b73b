"""Keeps a folder to one writer at a time, on a disk or in a bucket."""

import errno
import fcntl
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from raypool.errors import JobError
from raypool.storage.files import Location

RENEW_S, LEASE_S = 2.0, 30.0
_LOCK, _LEASE = ".lock", ".lease-"  # Parquet readers skip a name that begins with a dot


@contextmanager
def locked(folder: Location, say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Hold the folder, or raise if another process does. Call what this yields before each write.

    A disk's own lock ends with its process. Elsewhere, the holder keeps renewing a lease.
    """
    with ExitStack() as stack:
        if not folder.scheme and _lock_on_disk(folder, stack):
            yield lambda: None
        else:
            yield stack.enter_context(_Lease(folder, say)).check


def _lock_on_disk(folder: Location, stack: ExitStack) -> bool:
    """Returns false if the file system has no locks. NFS shares only those on regular files."""
    (path := Path(folder.path, _LOCK)).parent.mkdir(parents=True, exist_ok=True)
    file = stack.enter_context(path.open("ab"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_held = os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        is_held = False
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:
            raise _in_use(folder) from None
        return False
    if not is_held:  # its last holder deleted it meanwhile
        return _lock_on_disk(folder, stack)
    stack.callback(path.unlink, missing_ok=True)
    return True


class _Lease:
    """A file that its holder keeps writing again.

    Each process writes its own lease before it lists the others'. A bucket's listing shows every
    finished write, so of two processes at least one sees the other. All times are the bucket's.
    """

    def __init__(self, folder: Location, say: Callable[[str], None]) -> None:
        self._folder, self._file, self._say = folder, folder / f"{_LEASE}{uuid4().hex}", say
        self._ended, self._renewed_s = threading.Event(), 0.0
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "_Lease":
        first_seen: dict[str, int] = {}
        while others := self._try():
            self._file.delete()
            if any(first_seen.get(name, time_ns) != time_ns for name, time_ns in others.items()):
                raise _in_use(self._folder)
            if not first_seen:
                self._say(f"Waiting up to {LEASE_S:g} s to see if the last job is still running")
            first_seen = others
            time.sleep(RENEW_S * random.uniform(0.5, 1.5))
        self._renewing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewing.join()
        with suppress(OSError):  # it will expire
            self._file.delete()

    def check(self) -> None:
        """Raise if this process has been silent for so long that another may have the folder."""
        if time.monotonic() - self._renewed_s > LEASE_S - 2 * RENEW_S:
            raise JobError(f"the job could not renew its hold on {self._folder}; run it again")

    def _try(self) -> dict[str, int]:
        """Write this lease, and return the time of each other lease that has not expired."""
        self._renew()
        times = {
            e.path: e.mtime_ns for e in self._folder.entries() if e.base_name.startswith(_LEASE)
        }
        expired_ns = times.pop(self._file.path) - LEASE_S * 1e9
        for path in [path for path, time_ns in times.items() if time_ns < expired_ns]:
            Location(self._folder.scheme, path).delete()
            del times[path]
        return times

    def _renew(self) -> None:
        began_s = time.monotonic()
        self._file.write(lambda: [b""])
        self._renewed_s = began_s

    def _keep_renewing(self) -> None:
        with suppress(JobError):
            while not self._ended.wait(RENEW_S):
                self.check()  # a lease that has run out stays lost
                with suppress(OSError):
                    self._renew()


def _in_use(folder: Location) -> JobError:
    return JobError(f"another job is writing to {folder}; wait for it, or use another --output")
