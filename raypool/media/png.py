"""Reads a PNG file's chunks directly, for the cases where Pillow hides a chunk or fails on one."""

from collections.abc import Iterator
from zlib import crc32

SIGNATURE = b"\x89PNG\r\n\x1a\n"
DEEP_GREY, DEEP_GREY_WITH_ALPHA = b"\x10\x00", b"\x10\x04"
"""The header's two bytes for bit depth and colour type, in 16-bit greyscale files."""
_PIXELS, _HINTS = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS"), (b"sBIT", b"eXIf")


def chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's type and all of its bytes. A chunk's body begins at byte 8."""
    at, view = len(SIGNATURE), memoryview(data)
    while at < len(data):
        end = at + 12 + int.from_bytes(view[at : at + 4])
        yield data[at + 4 : at + 8], view[at:end]
        at = end


def without_metadata(data: bytes) -> bytes:
    """The file with only the chunks that affect the picture. Others may be damaged or too large."""
    return SIGNATURE + b"".join(
        whole
        for kind, whole in chunks(data)
        if kind in _PIXELS or (kind in _HINTS and crc32(whole[4:-4]) == int.from_bytes(whole[-4:]))
    )
