"""Reads the image in a cell. A job may read whatever its input names."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

from raypool.config import MediaConfig
from raypool.errors import BadRequestError, PassingError, about_image
from raypool.media.fetch import fetch
from raypool.media.limits import Allowance
from raypool.media.sources import is_bare_base64, read
from raypool.rpc.actor import gather_or_cancel
from raypool.storage import files
from raypool.storage.files import Location

# Hugging Face's struct, and the parts of OpenAI, Anthropic and chat templates.
_FIELDS = ("bytes", "url", "path", "image", "image_url", "source", "data", "base64", "b64_json")


def hash_of(content: bytes) -> str:
    return blake3(content).hexdigest(12)


def hash_of_file(file: Location) -> str:
    """Empty if it cannot be read."""
    try:
        return hash_of(file.read())
    except (OSError, ValueError):
        return ""


async def read_images(cells: Sequence[Any], folder: Location, media: MediaConfig) -> list[bytes]:
    allowance = Allowance(
        media.model_copy(update={"allow_private_hosts": True, "allowed_domains": ()})
    )
    allowance.count(len(cells))

    async def one(index: int, cell: Any) -> bytes:
        try:
            for wait_s in files.RETRY_WAITS_S:
                try:
                    return await _read(cell, folder, allowance)
                except PassingError:
                    await asyncio.sleep(wait_s)
            return await _read(cell, folder, allowance)
        except BadRequestError as error:
            raise about_image(index, error) from None

    return await gather_or_cancel(one(*pair) for pair in enumerate(cells))


async def _read(cell: Any, folder: Location, allowance: Allowance) -> bytes:
    while isinstance(cell, Mapping) and (inner := next(filter(None, map(cell.get, _FIELDS)), None)):
        cell = inner
    if isinstance(cell, str):
        cell = cell.strip()
        if cell[:8].lower().startswith(("http://", "https://")):
            return await fetch(cell, allowance, retries=False)  # a job is more patient
        if cell[:5].lower() == "data:":
            return await read(cell, allowance)
        if is_bare_base64(cell):
            return await read(f"data:;base64,{cell}", allowance)
    if isinstance(cell, bytes):
        return await read(cell, allowance)
    if not cell or not isinstance(cell, str | Location):
        raise BadRequestError(f"expected bytes, a path or a URL, got {cell!r:.60}")
    return await asyncio.to_thread(_read_file, cell, folder, allowance)


def _read_file(name: str | Location, folder: Location, allowance: Allowance) -> bytes:
    try:
        if isinstance(name, str):  # a path from Windows has only backslashes
            name = Location.of(name if "/" in name else name.replace("\\", "/"), folder)
        with name.system.open_input_file(name.path) as file:
            allowance.spend(file.size())
            return file.read()
    except BadRequestError:
        raise
    except FileNotFoundError:
        raise BadRequestError(f"{name!s:.300} does not exist") from None
    except (OSError, ValueError) as error:
        passing = isinstance(error, OSError) and files.is_passing(error)
        raise (PassingError if passing else BadRequestError)(
            f"cannot read {name!s:.300}: {error!s:.300}"
        ) from None
