"""Finds which of a TIFF file's frames are pages."""

from collections.abc import Iterator
from io import BytesIO
from itertools import islice
from typing import IO

from PIL.TiffImagePlugin import IMAGEWIDTH, PREFIXES, ImageFileDirectory_v2

_BIG_TIFF = 43
_SUBFILE_TYPE, _REDUCED_OR_MASK = 254, 0b101
_OLD_SUBFILE_TYPE, _OLD_REDUCED = 255, 2
_MAX_OTHER_FRAMES = 64
"""The most frames that may follow a page without being pages. An image pyramid halves its size at
each level, so it has far fewer."""


def is_tiff(start: bytes) -> bool:
    return start.startswith(tuple(PREFIXES))


def page_indices(file: IO[bytes]) -> Iterator[int]:
    """Yield the indices of the frames that are pages. Only the file's tags are read.

    The other frames are thumbnails, masks, or the levels of an image pyramid.
    """
    file.seek(0)
    header = file.read(16)
    tags = ImageFileDirectory_v2(header if header[2] == _BIG_TIFF else header[:8])
    offsets, last_page = set[int](), 0
    while tags.next and tags.next not in offsets:
        index, offset = len(offsets), tags.next
        offsets.add(offset)
        file.seek(offset)
        # If the file is cut short, `load` only warns, and leaves `tags.next` as it was.
        tags.load(file)
        if IMAGEWIDTH not in tags or (index and tags.next == offset):
            raise ValueError("it is cut short, or names a page that it lacks")
        is_extra = tags.get(_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK
        if not (index and (is_extra or tags.get(_OLD_SUBFILE_TYPE) == _OLD_REDUCED)):
            last_page = index
            yield index
        elif index - last_page > _MAX_OTHER_FRAMES:
            raise ValueError(f"a page has over {_MAX_OTHER_FRAMES} thumbnails and masks")


def has_later_pages(file: bytes) -> bool:
    """Whether this is a TIFF that goes on after its first page, even if that part is damaged."""
    found = 0
    try:
        for _ in islice(page_indices(BytesIO(file)), 2) if is_tiff(file) else ():
            found += 1
    # Pillow raises many kinds of exception for a damaged file.
    except Exception:
        return found > 0
    return found > 1
