"""From an image as a request gives it to the bytes of its file."""

import asyncio
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import pybase64
from PIL import Image

from raypool.config import MediaConfig
from raypool.errors import BadRequestError
from raypool.media.fetch import fetch, too_large
from raypool.media.samples import png

ImageSource: TypeAlias = str | bytes | Path | Image.Image
"""A string is a URL, and `media` limits what it may name. JSON can carry nothing else, so the other
forms come from the program that holds the pool, and are trusted."""

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


async def read(source: ImageSource, config: MediaConfig) -> bytes:
    if isinstance(source, str) and source[:8].lower().startswith(("http://", "https://")):
        return await fetch(source, config)
    data = await asyncio.to_thread(_read_local, source, config)
    if len(data) > config.max_image_size:
        raise too_large(config)
    return data


def _read_local(source: ImageSource, config: MediaConfig) -> bytes:
    match source:
        case bytes():
            return source
        case Path():
            return _read_file(source, config)
        case Image.Image():
            return _as_file(source)
        case str() if source[:5].lower() == "data:":
            return _read_data_uri(source)
        case str() if source[:5].lower() == "file:":
            return _read_file(_allowed_path(source, config), config)
    raise BadRequestError(f"expected a data:, http(s): or file: URL, got {source!r:.60}")


def _read_data_uri(uri: str) -> bytes:
    """The media type is ignored, as clients often get it wrong. The bytes tell the format."""
    header, comma, payload = uri.partition(",")
    if not comma:
        raise BadRequestError("the data: URI has no comma before its data")
    data = unquote_to_bytes(payload)
    if not header.strip().lower().endswith("base64"):
        return data
    data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError as error:
        raise BadRequestError(f"the data: URI is not valid base64: {error}") from None


def _allowed_path(url: str, config: MediaConfig) -> Path:
    path = Path(unquote(urlsplit(url).path)).resolve()
    if not any(path.is_relative_to(root.expanduser().resolve()) for root in config.allowed_paths):
        raise BadRequestError("the file is not under media.allowed_paths")
    return path


def _read_file(path: Path, config: MediaConfig) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(config.max_image_size + 1)
    except OSError as error:
        raise BadRequestError(f"cannot read {path}: {error.strerror}") from None


def _as_file(image: Image.Image) -> bytes:
    """Losslessly, so that the one decode path sees what the caller had."""
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return png(image)
