"""One way to name and reach a local file, `s3://` and `gs://`."""

import errno
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import unquote, urlsplit

from pyarrow import fs

from raypool.errors import BadRequestError

T = TypeVar("T")
RETRY_WAITS_S = (0.5, 2.0, 8.0)


@dataclass(frozen=True)
class Location:
    scheme: str
    """Empty for a local file."""
    path: str
    """Absolute, or beginning with the bucket. Never percent-encoded."""

    @classmethod
    def of(cls, name: str | os.PathLike[str], base: "Location | None" = None) -> "Location":
        """A relative name lies in `base`, or else in the working folder."""
        name = os.fspath(name)
        scheme, is_uri, rest = name.partition("://")
        if is_uri and scheme.lower() in ("s3", "gs"):
            return cls(scheme.lower(), rest.rstrip("/"))
        if name[:5].lower() == "file:":
            return cls("", unquote(urlsplit(name).path))
        if is_uri:
            raise BadRequestError(f"expected a path, s3:// or gs://, got {name!r:.80}")
        if base is not None and not name.startswith(("/", "~/")):
            return base / name
        return cls("", posixpath.normpath(Path(os.path.expanduser(name)).absolute()))  # noqa: PTH111

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.scheme, posixpath.normpath(posixpath.join(self.path, name)))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return type(self)(self.scheme, posixpath.dirname(self.path))

    @property
    def system(self) -> fs.FileSystem:
        return _system(self.scheme, self.path.split("/")[0])

    def info(self) -> fs.FileInfo:
        return retried(lambda: self.system.get_file_info(self.path))

    def entries(self) -> list[fs.FileInfo]:
        """Of this folder, by name. None if it does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True)
        try:
            entries = retried(lambda: self.system.get_file_info(selector))
            return sorted(entries, key=lambda entry: entry.path)
        except UnicodeError as error:
            raise OSError(
                errno.EILSEQ, f"a name in {self} is not UTF-8: {error.args[1]!r}"
            ) from None

    def walk(self, skip: Callable[["Location"], bool]) -> Iterator[tuple["Location", int]]:
        """Every file under this folder and its size, in an order that does not change."""
        for entry in self.entries():
            if skip(child := Location(self.scheme, entry.path)):
                continue
            if entry.type == fs.FileType.Directory:
                yield from child.walk(skip)
            else:
                yield child, entry.size or 0

    def write(self, data: bytes) -> None:
        """In place. A bucket shows the whole file or none; a disk may be left with a part."""

        def write() -> None:
            if not self.scheme:
                self.system.create_dir(self.parent.path)
            with self.system.open_output_stream(self.path, compression=None) as file:
                file.write(data)

        retried(write)


def is_passing(error: OSError) -> bool:
    if error.errno or isinstance(error, FileNotFoundError):  # from a disk, or a network mount
        return error.errno in (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.EMFILE)
    return not any(words in str(error) for words in ("ACCESS_DENIED", "is a directory", "NO_SUCH"))


def retried(work: Callable[[], T]) -> T:
    for wait_s in RETRY_WAITS_S:
        try:
            return work()
        except OSError as error:
            if not is_passing(error):
                raise
        time.sleep(wait_s)
    return work()


def credentials() -> dict[str, str]:
    """The variables by which this process reaches buckets."""
    names = (name for name in os.environ if name.startswith(("AWS_", "GOOGLE_")))
    return {name: os.environ[name] for name in names}


@cache
def _system(scheme: str, bucket: str) -> fs.FileSystem:
    if not scheme:
        return fs.LocalFileSystem()
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if scheme == "s3" and endpoint:  # Arrow would still ask AWS for the bucket's region
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
        return fs.S3FileSystem(endpoint_override=endpoint, region=region)
    return fs.FileSystem.from_uri(f"{scheme}://{bucket}")[0]
