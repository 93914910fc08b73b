"""Walks a file's structure to find the damage that FFmpeg's demuxers skip silently.

A demuxer resumes at the next intact packet, so the lost data would look like a pause. Garbage after
the last packet does not count as damage.
"""

import zlib

_TS_SYNC = b"\x47"
_TS_PACKET_BYTES = (188, 192, 204)
_CLUSTER, _SEGMENT = b"\x1f\x43\xb6\x75", b"\x18\x53\x80\x67"
_SHORT_IDS = {bytes([each]) for each in (0xA0, 0xA3, 0xA7, 0xAB, 0xAF, 0xBF, 0xE7, 0xEC)}
_SHORT_IDS.add(b"\x58\x54")
"""The ids of the elements in a Matroska cluster. The elements outside clusters have 4-byte ids."""
_OGG_PAGE = b"OggS"
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def has_broken_framing(file: bytes, format_name: str) -> bool:
    match format_name:
        case "matroska,webm":
            return file.find(_CLUSTER, _matroska_end(file)) >= 0
        case "ogg":
            return file.find(_OGG_PAGE, _ogg_end(file) + 1) >= 0
        case "mpegts":
            return _loses_sync(file)
    return False


def _matroska_end(file: bytes) -> int:
    """The offset at which the unbroken run of Matroska elements ends."""
    at = 0
    while at + 5 < len(file):
        name = file[at : at + 9 - file[at].bit_length()]
        if len(name) != 4 and name not in _SHORT_IDS:
            break
        size_at = at + len(name)
        width = 9 - file[size_at].bit_length()
        size = int.from_bytes(file[size_at : size_at + width], "big") & ((1 << 7 * width) - 1)
        # The walk steps into clusters and segments, and over every other element.
        end = size_at + width + (0 if name in (_CLUSTER, _SEGMENT) else size)
        if width > 8 or end > len(file):
            break
        at = end
    return at


def _ogg_end(file: bytes) -> int:
    """The offset at which the unbroken run of Ogg pages ends, or a page fails its checksum."""
    at = max(0, file.find(_OGG_PAGE))
    while file.startswith(_OGG_PAGE, at) and at + 27 <= len(file):
        table_end = at + 27 + file[at + 26]
        page = file[at : table_end + sum(file[at + 27 : table_end])]
        # Ogg's CRC is zlib's with every byte's bits reversed, and without its two inversions.
        blanked = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
        checksum = zlib.crc32(blanked, 0xFFFF_FFFF) ^ 0xFFFF_FFFF
        if checksum != int.from_bytes(page[22:26].translate(_REVERSED_BITS), "big"):
            break
        at += len(page)
    return at


def _loses_sync(file: bytes) -> bool:
    """Whether an MPEG transport stream loses its packet alignment and later regains it.

    Every packet begins with the same sync byte.
    """
    for step in _TS_PACKET_BYTES:
        for start in range(step):
            if file[start : start + 5 * step : step] == 5 * _TS_SYNC:
                marks = file[start::step]
                lost_at = start + step * (len(marks) - len(marks.lstrip(_TS_SYNC)))
                return any(5 * _TS_SYNC in file[lost_at + n :: step] for n in range(step))
    return False
