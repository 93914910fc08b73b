"""A process's own folder on the local disk, which does not outlive that process for long."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir, mkdtemp

_PREFIX = "raypool-scratch-"


class ScratchFolder:
    """A temporary folder that is made on first use, and is locked for as long as it is in use.

    The lock keeps systemd's cleaner away. An unlocked folder was left by a killed process, and is
    deleted whenever a new folder is made.
    """

    def __init__(self) -> None:
        self._path: Path | None = None

    @property
    def path(self) -> Path:
        if self._path is None:
            _delete_abandoned()
            # The folder gets its final name only once locked, or another process might delete it.
            new = Path(mkdtemp(prefix=f".{_PREFIX}"))
            self._lock = _lock(new)
            self._path = new.rename(new.with_name(new.name.removeprefix(".")))
        return self._path

    def close(self) -> None:
        if self._path is not None:
            shutil.rmtree(self._path, ignore_errors=True)
            os.close(self._lock)
            self._path = None


def _delete_abandoned() -> None:
    for folder in Path(gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # the folder is in use, or is another user's
            lock = _lock(folder)
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


def _lock(folder: Path) -> int:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    return lock
