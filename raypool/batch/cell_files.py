"""Reads the image, the page or the clip in a cell. A job may read whatever its input names."""

import asyncio
import os
import posixpath
import re
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import cycle
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

from blake3 import blake3

from raypool.batch.suffixes import is_pdf_name
from raypool.config import MediaConfig
from raypool.errors import BadRequestError, TransientError, about_item
from raypool.media.decode import is_pdf
from raypool.media.fetch import fetch
from raypool.media.limits import Allowance
from raypool.media.page_process import PageProcess
from raypool.media.pages import stored_page
from raypool.media.sources import is_bare_base64, is_long_base64, read
from raypool.media.tiff import is_tiff
from raypool.protocol.media import Modality
from raypool.storage import files
from raypool.storage.files import Location

# Hugging Face's struct, and the parts of OpenAI, Anthropic and chat templates.
_FIELDS = ("bytes", "url", "path", "image", "image_url", "source", "data", "base64", "b64_json")
_CLIP_FIELDS = ("video", "video_url", "audio", "audio_url")
_PAGE = re.compile(r"#page=(\d+)$")
_WHOLE = re.compile(r"[/\\]|~/|file:/|(s3|gs)://", re.IGNORECASE)
_HASH_BYTES, _BLOCK_BYTES = 12, 8 << 20
_COPIES, _copying = 32, threading.Lock()
_page_processes = cycle([PageProcess() for _ in range(1 + min(3, (os.cpu_count() or 1) // 4))])


def hash_of(content: bytes) -> str:
    return blake3(content).hexdigest(_HASH_BYTES)


class Page(NamedTuple):
    """The cell of a row that is a file, or one page of a file."""

    file: Location
    number: int | None
    is_document: bool


class FileVersion(NamedTuple):
    """A file that a row named, as it was when the row was done."""

    name: str
    """Its path from the row's folder, or else its whole location."""
    stamp: str | None
    """Its size, and its time or ETag. `None` if it could not be read."""
    hash: str | None
    """Empty if it could not be read. `None` if an earlier format has none, so that any will do."""


def version_now(was: FileVersion, folder: Location) -> FileVersion:
    """Today's version of a file. One that is gone counts as unchanged, so its answers stay."""
    is_whole = was.name.startswith(("s3://", "gs://", "../", "file://" if folder.scheme else "/"))
    file = Location.of(was.name, folder) if is_whole else folder.below(was.name)
    try:
        if (stamp := stamp_if_readable(file)) is None or stamp == was.stamp:
            return was
        hash = _if_readable(lambda: files.retried(partial(_hash_of_file, file, stamp)))
    except OSError:
        if was.hash != "":
            raise
        return was  # its row has an error, and no answer that could be stale
    return was if hash is None else was._replace(stamp=stamp, hash=hash)


def stamp_if_readable(file: Location) -> str | None:
    return _if_readable(file.stamp)


def _if_readable(read: Callable[[], str]) -> str | None:
    """A failure that may pass is raised, as it tells nothing about the file."""
    try:
        return read()
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and files.is_passing(error):
            raise
        return None


@lru_cache(256)
def _hash_of_file(file: Location, stamp: str) -> str:
    """Once for all the pages of a document."""
    hasher = blake3()
    with file.system.open_input_file(file.path) as stream:
        while block := stream.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest(_HASH_BYTES)


class CellReader:
    """Reads the media of one row, and notes the version of each file that it opens."""

    def __init__(self, folder: Location, media: MediaConfig, dpi: int) -> None:
        self._folder, self._dpi = folder, dpi
        self._media = media.model_copy(update={"allow_private_hosts": True, "allowed_domains": ()})
        self._versions: dict[Location, FileVersion] = {}
        self.has_drawn = False

    @property
    def versions(self) -> list[FileVersion]:
        return [*self._versions.values()]

    async def read(self, cells: Sequence[tuple[Modality, Any]]) -> list[bytes]:
        allowance = Allowance(self._media)
        allowance.count(len(modalities := [modality for modality, _ in cells]))

        async def one(index: int, modality: Modality, cell: Any) -> bytes:
            try:
                for wait_s in files.RETRY_WAITS_S:
                    try:
                        return await self._read(cell, allowance.of(modality))
                    except TransientError:
                        await asyncio.sleep(wait_s)
                return await self._read(cell, allowance.of(modality))
            except BadRequestError as error:
                raise about_item(index, error, modalities) from None

        # Every file is read even if one fails, or the next run would take the others for changed.
        reads = [asyncio.ensure_future(one(index, *cell)) for index, cell in enumerate(cells)]
        await asyncio.gather(*reads, return_exceptions=True)
        return [each.result() for each in reads]

    async def _read(self, cell: Any, allowance: Allowance) -> bytes:
        fields = _FIELDS if allowance.modality == "image" else (*_FIELDS, *_CLIP_FIELDS)
        while isinstance(cell, Mapping) and (
            inner := next(filter(None, map(cell.get, fields)), None)
        ):
            cell = inner
        cell, number, is_document = cell.strip() if isinstance(cell, str) else cell, None, False
        if isinstance(cell, Page):
            cell, number, is_document = cell
        elif isinstance(cell, str) and (named := _PAGE.search(cell[-32:])):
            cell, number, is_document = cell.removesuffix(named[0]), int(named[1]), True
        if (content := await _content(cell, allowance)) is None:
            read_file = partial(self._read_file, cell, number, is_document, allowance)
            return await asyncio.to_thread(_opening, cell, self._folder, read_file)
        if is_document or (allowance.modality == "image" and is_pdf(content)):
            return await asyncio.to_thread(self._draw, content, content, number)
        return content

    def _read_file(
        self, cell: Any, number: int | None, is_document: bool, allowance: Allowance, file: Location
    ) -> bytes:
        if isinstance(cell, Location):
            name = str(file).removeprefix(f"{self._folder}/")
        elif not _WHOLE.match(cell):  # it stays relative, as a table and its media move together
            name = posixpath.relpath(file.path, self._folder.path)
        elif self._folder.scheme and not file.scheme:  # a key in a bucket may begin with / too
            name = Path(file.path).as_uri()
        else:
            name = str(file)
        self._versions[file] = FileVersion(name, None, "")
        # The stamp comes first. If the file changes meanwhile, the next run then looks at it again.
        stamp = file.stamp()
        if is_document or is_pdf_name(file.name):
            with _copying:
                self._versions[file] = FileVersion(name, stamp, _hash_of_file(file, stamp))
                path = _copy_of(file, stamp).name if file.scheme else file.path
                document = Path(path).open("rb")  # noqa: SIM115
            with document:  # of any size, as only a page is read
                # This path holds even if the copy of a file in a bucket is deleted meanwhile.
                opened = Path(f"/proc/{os.getpid()}/fd/{document.fileno()}")
                return self._draw(opened, document.read(4), number)
        with file.system.open_input_file(file.path) as stream:
            self._versions[file] = FileVersion(name, stamp, "")  # in case it is too large
            allowance.spend(stream.size())
            content = stream.read()
        self._versions[file] = FileVersion(name, stamp, hash_of(content))
        return content

    def _draw(self, document: Path | bytes, start: bytes, number: int | None) -> bytes:
        """A TIFF's page is bounded by its pixels. Only a PDF's needs a process of its own."""
        draw = partial(stored_page, document, number, self._dpi, self._media)
        if is_tiff(start):
            return draw()
        self.has_drawn = True
        return next(_page_processes).run(draw, self._media)


async def _content(cell: Any, allowance: Allowance) -> bytes | None:
    """`None` if the cell names a file."""
    if isinstance(cell, str):
        if cell[:8].lower().startswith(("http://", "https://")):
            return await fetch(cell, allowance, retries=False)  # a job is more patient
        if cell[:5].lower() == "data:":
            return await read(cell, allowance)
        if is_bare_base64(cell) or (allowance.modality != "image" and is_long_base64(cell)):
            return await read(f"data:;base64,{cell}", allowance)
    if isinstance(cell, bytes):
        return await read(cell, allowance)
    if not cell or not isinstance(cell, str | Location):
        raise BadRequestError(f"expected bytes, a path or a URL, got {cell!r:.60}")
    return None


def on_a_disk(document: Location) -> IO[bytes]:
    """Open a document. One in a bucket is copied, as PDFium would call a failed read damage."""
    if not document.scheme:
        return Path(document.path).open("rb")
    copy = NamedTemporaryFile()  # noqa: SIM115
    with document.system.open_input_file(document.path) as source:
        shutil.copyfileobj(source, copy, _BLOCK_BYTES)
    copy.seek(0)
    return copy


@lru_cache(_COPIES)
def _copy_of(document: Location, stamp: str) -> IO[bytes]:
    """Once for all its pages. The file goes when the cache drops it."""
    return on_a_disk(document)


def _opening(name: str | Location, folder: Location, use: Callable[[Location], bytes]) -> bytes:
    try:
        if isinstance(name, str):  # a path from Windows has only backslashes
            name = Location.of(name if "/" in name else name.replace("\\", "/"), folder)
        return use(name)
    except BadRequestError:
        raise
    except FileNotFoundError:
        raise BadRequestError(f"{name!s:.300} does not exist") from None
    except (OSError, ValueError) as error:
        passing = isinstance(error, OSError) and files.is_passing(error)
        raise (TransientError if passing else BadRequestError)(
            f"cannot read {name!s:.300}: {error!s:.300}"
        ) from None
