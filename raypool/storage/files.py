"""Reads, writes and lists files, whether they are local or at `s3://` and `gs://` URLs."""

import errno
import os
import posixpath
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import NamedTuple, Self, TypeVar
from urllib.parse import unquote, urlsplit

from pyarrow import fs

from raypool.errors import BadRequestError

T = TypeVar("T")
RETRY_WAITS_S = (0.5, 2.0, 8.0)
_VERSION_FIELDS = ("etag", "generation", "md5hash")
_LASTING_ERRORS = ("ACCESS_DENIED", "NO_SUCH", "is a directory", "Not a regular file")
_SPOOLED_BYTES = 256 << 20
# The variables that name a credentials file, each with the variables that depend on that file.
_CREDENTIAL_FILES = {
    "GOOGLE_APPLICATION_CREDENTIALS": (),
    "AWS_CA_BUNDLE": (),
    "AWS_CONFIG_FILE": ("AWS_PROFILE",),
    "AWS_SHARED_CREDENTIALS_FILE": ("AWS_PROFILE",),
    "AWS_WEB_IDENTITY_TOKEN_FILE": ("AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME"),
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": ("AWS_CONTAINER_CREDENTIALS_FULL_URI",),
}


@dataclass(frozen=True)
class Location:
    """The address of a file or folder, on the local disk or in a bucket."""

    scheme: str
    """Empty for a local file."""
    path: str
    """An absolute path, or a path that begins with the bucket. It is never percent-encoded."""

    @classmethod
    def of(cls, name: str | os.PathLike[str], base: "Location | None" = None) -> "Location":
        """Parse a path or a URL. A relative path starts from `base`, or else the working folder."""
        name = os.fspath(name)
        scheme, is_uri, rest = name.partition("://")
        if is_uri and scheme.lower() in ("s3", "gs"):
            return cls(scheme.lower(), rest.rstrip("/"))
        if name[:5].lower() == "file:":
            return cls.of(path_of(name, base.path if base and not base.scheme else "."), base)
        if is_uri:
            raise BadRequestError(f"expected a path, s3:// or gs://, got {name!r:.80}")
        if base is not None and not name.startswith(("/", "~/")):
            return base / name
        return cls("", posixpath.normpath(Path(os.path.expanduser(name)).absolute()))  # noqa: PTH111

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.scheme, posixpath.normpath(posixpath.join(self.path, name)))

    def below(self, name: str) -> Self:
        """Join as text, since a key in a bucket may hold what a path would lose."""
        return type(self)(self.scheme, f"{self.path}/{name}")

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

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """List this folder, sorted by name. The list is empty if the folder does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        try:
            entries = retried(lambda: self.system.get_file_info(selector))
            return sorted(entries, key=lambda entry: entry.path.split("/"))
        except UnicodeError as error:
            raise OSError(
                errno.EILSEQ, f"a name in {self} is not UTF-8: {error.args[1]!r}"
            ) from None

    def walk(self, enters: Callable[["Location"], bool]) -> Iterator["Entry"]:
        """Yield every file under this folder, sorted by name.

        On a disk, a subfolder for which `enters` is false is not searched, and is yielded instead.
        """
        if not self.scheme:
            return _walk_disk(self, enters, frozenset())
        # A bucket has no real folders. Listing level by level would miss any without a marker
        # object.
        files = (info for info in self.entries(recursive=True) if info.is_file)
        return (Entry(Location(self.scheme, f.path), f.size, f.mtime_ns or 0) for f in files)

    def read(self) -> bytes:
        def read() -> bytes:
            with self.system.open_input_stream(self.path, compression=None) as file:
                return file.read()

        return retried(read)

    def stamp(self) -> str:
        """A text that changes whenever this file does: its size, and its time or its ETag."""
        if not self.scheme:
            status = retried(Path(self.path).stat)
            return f"{status.st_size}:{status.st_mtime_ns}"

        def ask() -> str:
            with self.system.open_input_file(self.path) as file:
                known = {name.lower(): value for name, value in file.metadata().items()}
                return f"{file.size()}:{[known.get(name) for name in _VERSION_FIELDS]}"

        return retried(ask)

    def write(self, pieces: Callable[[], Iterable[bytes]]) -> None:
        """Write the file whole or not at all."""
        if not self.scheme:
            return retried(lambda: self._write_on_disk(pieces))
        # Ctrl-C reaches only the main thread, where it would complete an upload with half a file.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(retried, lambda: self._upload(pieces)).result()

    def _upload(self, pieces: Callable[[], Iterable[bytes]]) -> None:
        # A bucket would keep what had been sent if a later piece failed, so all are made first.
        with SpooledTemporaryFile(_SPOOLED_BYTES) as whole:
            for piece in pieces():
                whole.write(piece)
            whole.seek(0)
            with self.system.open_output_stream(self.path, compression=None) as file:
                shutil.copyfileobj(whole, file)

    def _write_on_disk(self, pieces: Callable[[], Iterable[bytes]]) -> None:
        (path := Path(self.path)).parent.mkdir(parents=True, exist_ok=True)
        hidden = path.with_name(f".{path.name}.new")
        try:
            with hidden.open("wb") as file:
                file.writelines(pieces())
                file.flush()
                os.fsync(file.fileno())
            try:
                hidden.replace(path)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
                    raise
                # A mounted bucket cannot rename, but it shows a file only once that is whole.
                shutil.copyfile(hidden, path)
        finally:
            hidden.unlink(missing_ok=True)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            retried(lambda: self.system.delete_file(self.path))


class Entry(NamedTuple):
    """A file that `Location.walk` found, or something that it could not read as a file."""

    location: Location
    size: int = 0
    mtime_ns: int = 0
    problem: str | None = None
    """Why the entry cannot be read as a file, if it cannot."""
    is_shut: bool = False
    """Whether the entry is a folder that could not be listed."""


def _walk_disk(
    folder: Location, enters: Callable[[Location], bool], above: frozenset[Path]
) -> Iterator[Entry]:
    """Walk a local folder. Arrow's listing omits broken links, and loops on a link to a parent."""
    if (real := Path(folder.path).resolve()) in above:
        yield Entry(folder, problem="a link to a folder above it")
        return
    try:
        names = sorted(retried(lambda: [path.name for path in real.iterdir()]))
    except PermissionError:
        if not above:
            raise
        yield Entry(folder, problem="a folder that may not be read", is_shut=True)
        return
    for name in names:
        try:
            status = retried((real / name).stat)
        except OSError as error:
            is_link = (real / name).is_symlink()
            yield Entry(folder / name, problem="a broken link" if is_link else error.strerror)
            continue
        if stat.S_ISREG(status.st_mode):
            yield Entry(folder / name, status.st_size, status.st_mtime_ns)
        elif stat.S_ISDIR(status.st_mode) and enters(folder / name):
            yield from _walk_disk(folder / name, enters, above | {real})
        else:
            yield Entry(folder / name, problem="not a regular file")


def is_passing(error: OSError) -> bool:
    """Whether the error may be transient, so that a retry is worthwhile."""
    if error.errno or isinstance(error, FileNotFoundError):  # from a disk, or a network mount
        return error.errno in (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.EMFILE)
    return not any(words in str(error) for words in _LASTING_ERRORS)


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
    """Return the environment variables with which this process reaches buckets."""
    names = (name for name in os.environ if name.startswith(("AWS_", "GOOGLE_")))
    return {name: os.environ[name] for name in names}


def adopt_credentials(variables: Mapping[str, str]) -> None:
    """Copy another process's `credentials` into this process's environment.

    Variables that need a file which this node lacks are skipped, so the node's own account applies.
    """
    absent = [n for n in _CREDENTIAL_FILES if n in variables and not Path(variables[n]).is_file()]
    left_out = {*absent, *(other for name in absent for other in _CREDENTIAL_FILES[name])}
    os.environ.update({name: v for name, v in variables.items() if name not in left_out})


@cache
def _system(scheme: str, bucket: str) -> fs.FileSystem:
    if not scheme:
        return fs.LocalFileSystem()
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if scheme == "s3" and endpoint:  # Arrow would still ask AWS for the bucket's region
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
        return fs.S3FileSystem(endpoint_override=endpoint, region=region)
    emulator = urlsplit(os.environ.get("STORAGE_EMULATOR_HOST", ""))
    if scheme == "gs" and emulator.netloc:
        address = {"endpoint_override": emulator.netloc, "scheme": emulator.scheme}
        return fs.GcsFileSystem(anonymous=True, **address)
    return fs.FileSystem.from_uri(f"{scheme}://{bucket}")[0]


def path_of(file_url: str, base: str = ".") -> str:
    """Return a file URL's path. In `file://media/a.png`, the "host" may be a folder in `base`."""
    host, path = map(unquote, urlsplit(file_url)[1:3])
    return host + path if Path(base, host).is_dir() else path
