"""Reads the image, the page or the clip in a cell. A job may read whatever its input names."""

import asyncio
import os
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
from raypool.runtime.calls import gather_or_cancel
from raypool.storage import files
from raypool.storage.files import Location

# Hugging Face's struct, and the parts of OpenAI, Anthropic and chat templates.
_FIELDS = ("bytes", "url", "path", "image", "image_url", "source", "data", "base64", "b64_json")
_CLIP_FIELDS = ("video", "video_url", "audio", "audio_url")
_PAGE = re.compile(r"#page=(\d+)$")
_HASH_BYTES, _BLOCK_BYTES = 12, 8 << 20
_COPIES, _copying = 32, threading.Lock()
_page_processes = cycle([PageProcess() for _ in range(1 + min(3, (os.cpu_count() or 1) // 4))])


def hash_of(content: bytes) -> str:
    return blake3(content).hexdigest(_HASH_BYTES)


class Page(NamedTuple):
    """A reference to one page of a document."""

    document: Location | str
    number: int | None
    """`None` for the only one."""


def hash_of_file(file: Location) -> str:
    """Empty if it cannot be read."""

    def attempt() -> str:
        hasher = blake3()
        with file.system.open_input_file(file.path) as stream:
            while block := stream.read(_BLOCK_BYTES):
                hasher.update(block)
        return hasher.hexdigest(_HASH_BYTES)

    try:
        return files.retried(attempt)
    except (OSError, ValueError):
        return ""


async def read_files(
    cells: Sequence[tuple[Modality, Any]], folder: Location, media: MediaConfig, dpi: int
) -> list[bytes]:
    allowance = Allowance(
        media.model_copy(update={"allow_private_hosts": True, "allowed_domains": ()})
    )
    allowance.count(len(modalities := [modality for modality, _ in cells]))

    async def one(index: int, modality: Modality, cell: Any) -> bytes:
        try:
            for wait_s in files.RETRY_WAITS_S:
                try:
                    return await _read(cell, folder, allowance.of(modality), dpi)
                except TransientError:
                    await asyncio.sleep(wait_s)
            return await _read(cell, folder, allowance.of(modality), dpi)
        except BadRequestError as error:
            raise about_item(index, error, modalities) from None

    return await gather_or_cancel(one(index, *cell) for index, cell in enumerate(cells))


async def _read(cell: Any, folder: Location, allowance: Allowance, dpi: int) -> bytes:
    fields = _FIELDS if allowance.modality == "image" else (*_FIELDS, *_CLIP_FIELDS)
    while isinstance(cell, Mapping) and (inner := next(filter(None, map(cell.get, fields)), None)):
        cell = inner
    cell, number = cell.strip() if isinstance(cell, str) else cell, None
    if is_page := isinstance(cell, Page):
        cell, number = cell
    elif isinstance(cell, str) and (named := _PAGE.search(cell[-32:])):
        cell, number = cell.removesuffix(named[0]), int(named[1])

    def as_image(document: Path | bytes, start: bytes) -> bytes:
        """A TIFF's page is bounded by its pixels. Only a PDF's needs a process of its own."""
        draw = partial(stored_page, document, number, dpi, allowance.config)
        return draw() if is_tiff(start) else next(_page_processes).run(draw, allowance.config)

    def read_named(location: Location) -> bytes:
        if is_page or number is not None or is_pdf_name(location.name):
            with _on_a_disk(location) as document:  # of any size, as only a page is read
                # This path holds even if the copy of a file in a bucket is deleted meanwhile.
                opened = Path(f"/proc/{os.getpid()}/fd/{document.fileno()}")
                return as_image(opened, document.read(4))
        with location.system.open_input_file(location.path) as file:
            allowance.spend(file.size())
            return file.read()

    if (content := await _content(cell, allowance)) is None:
        return await asyncio.to_thread(_opening, cell, folder, read_named)
    if number is not None or (allowance.modality == "image" and is_pdf(content)):
        return await asyncio.to_thread(as_image, content, content)
    return content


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


def _on_a_disk(document: Location) -> IO[bytes]:
    """One in a bucket is copied, once for all its pages."""
    if not document.scheme:
        return Path(document.path).open("rb")
    with _copying:
        return Path(_copy_of(document, document.info().mtime_ns).name).open("rb")


@lru_cache(_COPIES)
def _copy_of(document: Location, mtime_ns: int) -> IO[bytes]:
    """The file goes when the cache drops it."""
    copy = NamedTemporaryFile()  # noqa: SIM115
    with document.system.open_input_file(document.path) as source:
        shutil.copyfileobj(source, copy, _BLOCK_BYTES)
    copy.flush()
    return copy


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
