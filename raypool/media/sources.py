"""Reads an item's file from a URL, a path, bytes, a PIL image or an array."""

import asyncio
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote_to_bytes

import numpy as np
import pybase64
from numpy.typing import NDArray
from PIL import Image

from raypool.config import MediaConfig
from raypool.errors import BadRequestError
from raypool.media.decode import as_shown
from raypool.media.fetch import fetch
from raypool.media.limits import Allowance
from raypool.media.samples import png
from raypool.protocol.media import SMALL_BYTES
from raypool.storage.files import path_of

ImageSource: TypeAlias = str | bytes | Path | Image.Image | NDArray[Any]
"""The forms in which a caller may give an item. A string is a URL or an absolute path, and the
`media` config limits what it may name. The other forms are trusted: JSON cannot carry them, so they
come from the program that holds the pool."""

FRAMES = b"data:video/jpeg;base64,"
"""The prefix of a video that is sent as vLLM's list of frames. The whole URI, in which commas
separate the frames, serves as the video's file."""
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BASE64_HEADER = re.compile(r"data:[^,]{0,200}codecs=.{0,200}?;\s*base64,", re.IGNORECASE)
_BLANKS = " \t\r\n"
# How JPEG, PNG, GIF, WebP, BMP, TIFF, and AVIF or HEIF files begin in base64.
_BASE64_IMAGE = re.compile(
    r"([/_]9j[/_]|iVBORw0KGg|R0lGOD|UklGR|Qk[\w+/-]{6}AAAA|SUkqA|TU0AK|AAAA.GZ0eX)[\w+/=\s-]{32,}"
)


def is_bare_base64(text: str) -> bool:
    """Whether the text is an image file in base64, without a `data:` prefix."""
    return bool(_BASE64_IMAGE.fullmatch(text[:1024]))


def is_long_base64(text: str) -> bool:
    """Whether the text is a file of any kind in base64. No path is this long without a dot."""
    return bool(re.fullmatch(r"[\w+/=\s-]{1024}", text[:1024]))


async def read(source: ImageSource, allowance: Allowance) -> bytes:
    """Return the bytes of an item's file, and count them against the request's limits."""
    if isinstance(source, str) and source[:8].lower().startswith(("http://", "https://")):
        return await fetch(source, allowance)
    if isinstance(source, str) and source.startswith("data:") and len(source) < SMALL_BYTES:
        return _read_data_uri(source, allowance)
    return await asyncio.to_thread(_read_local, source, allowance)


def _read_local(source: Any, allowance: Allowance) -> bytes:
    match source:
        case str() if source[:5].lower() == "data:":
            return _read_data_uri(source, allowance)
        case str() if is_bare_base64(source):
            raise BadRequestError("this is base64 alone; put `data:image/jpeg;base64,` before it")
        case str() if source[:5].lower().startswith(("file:", "/")):
            return _read_file(_allowed_path(source, allowance.config), allowance)
        case os.PathLike():
            return _read_file(Path(source), allowance)
        case bytes() | bytearray() | memoryview():
            data = bytes(source)
        case _ if allowance.modality != "image":
            raise BadRequestError(
                "expected a data:, http(s): or file: URL (in Python also a pathlib.Path or bytes), "
                f"got {source!r:.60}"
            )
        case Image.Image():
            data = _as_file(source)
        case _ if hasattr(source, "__array__"):
            data = _as_file(_from_array(source))
        case _:
            raise BadRequestError(
                f"expected a data:, http(s): or file: URL (in Python also a pathlib.Path, bytes, "
                f"a PIL image or an array), got {source!r:.60}"
            )
    allowance.spend(len(data))
    return data


def _read_data_uri(uri: str, allowance: Allowance) -> bytes:
    """Decode a `data:` URI. Its media type is ignored, because clients often get the type wrong."""
    # A browser leaves the commas of `video/webm;codecs=vp8,opus` unquoted.
    header = _BASE64_HEADER.match(uri)
    if not (start := header.end() if header else uri.find(",") + 1):
        raise BadRequestError("the data: URI has no comma before its data")
    if allowance.modality == "video" and uri[:start].lower().startswith("data:video/jpeg;"):
        allowance.spend((len(uri) - start) * 3 // 4)
        return FRAMES + uri[start:].encode(errors="replace")
    is_base64 = uri[: start - 1].strip().lower().endswith("base64")
    size = len(uri) - start
    if size > allowance.max_file_size:  # only then is the exact size worth computing
        size -= 2 * uri.count("%", start) + is_base64 * sum(uri.count(c, start) for c in _BLANKS)
    allowance.spend(max(0, size - uri[-8:].count("=")) * 3 // 4 if is_base64 else size)
    try:
        data = from_base64(uri[start:]) if is_base64 else unquote_to_bytes(uri[start:])
    except ValueError as error:
        raise BadRequestError(f"the data: URI is not valid base64: {error}") from None
    allowance.check(len(data))
    return data


def from_base64(text: str) -> bytes:
    """Decode base64 that may be percent-encoded, wrapped in lines, URL-safe or unpadded.

    Repairing the text costs ten times as much as decoding it, so a strict decode is tried first.
    """
    with suppress(ValueError):
        return pybase64.b64decode(text, validate=True)
    data = unquote_to_bytes(text).translate(_URL_SAFE, _BLANKS.encode()).rstrip(b"=")
    return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)


def _allowed_path(url: str, config: MediaConfig) -> Path:
    try:
        path = Path(url if url[0] == "/" else path_of(url)).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise BadRequestError(f"not a valid path: {error}") from None
    if not any(path.is_relative_to(root.expanduser().resolve()) for root in config.allowed_paths):
        raise BadRequestError(
            "the file is not under media.allowed_paths; add its folder there, or send a data: URL"
        )
    return path


def _read_file(path: Path, allowance: Allowance) -> bytes:
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):  # a pipe would block for ever
            raise BadRequestError(f"{path} is not a regular file")
        allowance.spend(status.st_size)
        with path.open("rb") as file:
            return file.read(status.st_size)
    except OSError as error:
        raise BadRequestError(f"cannot read {path}: {error.strerror}") from None


def _from_array(source: Any) -> Image.Image:
    """Convert a uint8 array to an image. Other dtypes are refused, as their range is unknown."""
    try:
        array = np.asarray(source)
    except (RuntimeError, TypeError) as error:  # such as a tensor on a GPU
        raise BadRequestError(f"cannot be read as an array: {error}") from None
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if array.dtype != np.uint8 or not is_image or not array.size:
        raise BadRequestError(
            "expected a uint8 array with 1, 3 or 4 channels, first or last; "
            f"got {array.dtype}{[*array.shape]}"
        )
    return Image.fromarray(array)


def _as_file(image: Image.Image) -> bytes:
    """Encode a PIL image as a PNG, with the pixels that decoding its original file would give."""
    try:
        image.load()
        return png(as_shown(image))
    except Exception as error:  # Pillow opens lazily, so a damaged file shows only now
        raise BadRequestError(f"cannot be decoded: {error}") from error
