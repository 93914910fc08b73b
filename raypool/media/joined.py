"""Splits a file that is several files joined, as `cat` and streaming speech services make them.

FFmpeg reads only the first of several WAV or MP4 files, and stumbles over the tags and headers
between MP3, FLAC or Ogg files.
"""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from raypool.errors import BadRequestError
from raypool.media.containers import stated_size

_MAX_PIECES = 4096
_ID3_TAG = re.compile(rb"ID3[\2-\4]\0(.)([\0-\x7f]{4})(?=[A-Z0-9]{3}|\0\0\0|\xff)", re.DOTALL)
_HAS_FOOTER, _FOOTER_BYTES = 0x10, 10
_NO_SOUND = re.compile(
    rb"\0*+((TAG|APETAGEX|LYRICSBEGIN)(?!.*\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{256}).*)?", re.S
)
"""Matches a piece without audio, as may be left beside an ID3 tag: padding, or tags of other kinds
with no MP3 frame after them."""
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_WAV_START = re.compile(rb"RIFF....WAVE(?=fmt |JUNK|bext)", re.DOTALL)
_OGG_PAGE = re.compile(rb"OggS\0([\0-\7])")
_FIRST_PAGE = 2


def split_joined(file: bytes) -> list[bytes]:
    """The files that this one consists of. Nearly always, that is the file itself."""
    spans = [*islice(_spans(file), _MAX_PIECES + 1)]
    if len(spans) > _MAX_PIECES:
        raise BadRequestError(f"the file consists of more than {_MAX_PIECES:,} joined files")
    return [file[slice(*span)] for span in spans if not _NO_SOUND.fullmatch(file, *span)] or [file]


def _spans(file: bytes) -> Iterator[tuple[int, int]]:
    if file.startswith((b"ID3", b"\xff")):
        yield from _between_tags(file)
    else:
        yield from pairwise([0, *islice(filter(None, _starts(file)), _MAX_PIECES), len(file)])


def _starts(file: bytes) -> Iterator[int]:
    if file.startswith(b"fLaC"):
        return (found.start() for found in _FLAC_START.finditer(file))
    if file[8:12] == b"WAVE" and stated_size(file) != len(file):
        return (found.start() for found in _WAV_START.finditer(file))
    if file.startswith(b"OggS"):
        return _ogg_starts(file)
    return _mp4_starts(file) if file[4:8] == b"ftyp" else iter(())


def _between_tags(file: bytes) -> Iterator[tuple[int, int]]:
    """The byte ranges between ID3 tags. A tag may hold a picture that looks like MP3 frames."""
    start = 0
    while tag := _ID3_TAG.search(file, start):
        yield start, tag.start()
        start = tag.end() + sum(byte << 7 * place for place, byte in enumerate(tag[2][::-1]))
        start += _FOOTER_BYTES if tag[1][0] & _HAS_FOOTER else 0
    yield start, len(file)


def _ogg_starts(file: bytes) -> Iterator[int]:
    """The offsets at which further Ogg files begin.

    In one file, the first pages of all tracks come before any other page.
    """
    for before, page in pairwise(_OGG_PAGE.finditer(file)):
        if page[1][0] == _FIRST_PAGE != before[1][0]:
            yield page.start()


def _mp4_starts(file: bytes) -> Iterator[int]:
    """The offsets at which MP4 files begin. Each file begins with a top-level box named `ftyp`."""
    at = 0
    while at < len(file):
        if file[at + 4 : at + 8] == b"ftyp":
            yield at
        size = int.from_bytes(file[at : at + 4], "big")
        if size == 1:
            size = int.from_bytes(file[at + 8 : at + 16], "big")
        if size < 8:
            return
        at += size
