"""A node's disk cache, for results that outlive a run and can always be computed again."""

import os
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from raypool.protocol.keys import fingerprint

_READ_BYTES = 16 << 20


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "raypool"
    return Path(os.environ.get("RAYPOOL_CACHE_DIR") or default)


def file_digest(file: Path) -> str:
    """Hash a file's content. A large file's hash is cached on disk until the file changes."""
    status = file.stat()
    state = [str(file), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    kept = cache_root() / "digests" / fingerprint({"file": state})
    is_large = status.st_size > _READ_BYTES
    with suppress(OSError):
        if is_large and len(digest := kept.read_text()) == 2 * blake3.digest_size:
            return digest
    hasher = blake3(max_threads=blake3.AUTO)
    with file.open("rb") as stream:
        while piece := stream.read(_READ_BYTES):
            hasher.update(piece)
    if is_large:
        with suppress(OSError):  # a disk that cannot be written only costs time
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(hasher.hexdigest())
    return hasher.hexdigest()
