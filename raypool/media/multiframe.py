"""Finds the frames of an animated image from the file's structure, without decoding any."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile

from raypool.media import png

_GIF_EXTENSION, _GIF_FRAME, _GIF_END = b"!", b",", b";"
_GIF_PART = re.compile(b"|".join([_GIF_EXTENSION, _GIF_FRAME, _GIF_END]))


def is_webp(file: bytes) -> bool:
    return file.startswith(b"RIFF") and file[8:12] == b"WEBP"


def is_animated(file: bytes) -> bool:
    """Whether this is a GIF, PNG, WebP, AVIF or HEIF file with more than one frame.

    Pillow could tell too, but only after it has allocated a frame.
    """
    if file.startswith(png.SIGNATURE):
        header = takewhile(lambda chunk: chunk[0] != b"IDAT", png.chunks(file))
        return any(kind == b"acTL" and int.from_bytes(whole[8:12]) > 1 for kind, whole in header)
    if file.startswith(b"GIF8"):
        return _has_several(_gif_frames(file))
    if is_webp(file):
        return _has_several(webp_delays_ms(file))
    if file[4:8] == b"ftyp":  # AVIF and HEIF name their brands in this box
        return file[8:12] == b"msf1" or file.find(b"avis", 8, int.from_bytes(file[:4])) > 0
    return False


def webp_delays_ms(file: bytes) -> Iterator[int]:
    """Yield how long each frame of an animated WebP is shown. A still image yields nothing."""
    at, end = 12, min(len(file), 8 + int.from_bytes(file[4:8], "little"))
    while at + 8 <= end:
        if file.startswith(b"ANMF", at):
            yield int.from_bytes(file[at + 20 : at + 23], "little")
        size = int.from_bytes(file[at + 4 : at + 8], "little")
        at += 8 + size + size % 2


def _gif_frames(file: bytes) -> Iterator[int]:
    """Yield the offset of each frame."""

    def palette_bytes(flags_at: int) -> int:
        flags = int.from_bytes(file[flags_at : flags_at + 1])
        return 6 << (flags & 7) if flags & 0x80 else 0

    at = 13 + palette_bytes(10)
    # Decoders skip stray bytes between the parts.
    while (part := _GIF_PART.search(file, at)) and part[0] != _GIF_END:
        at = part.start()
        if part[0] == _GIF_FRAME:
            yield at
            at += 11 + palette_bytes(at + 9)
        else:
            at += 2
        while at < len(file) and file[at]:  # blocks that begin with their length, until it is 0
            at += 1 + file[at]
        at += 1


def _has_several(frames: Iterator[int]) -> bool:
    return len([*islice(frames, 2)]) == 2
