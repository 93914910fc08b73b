"""Which of a TIFF file's frames are pages."""

from collections.abc import Iterator
from io import BytesIO
from itertools import islice

from PIL import ImageSequence
from PIL.TiffImagePlugin import PREFIXES, TiffImageFile

_REDUCED, _SUBFILE_TYPE = 1, 254


def is_tiff(start: bytes) -> bool:
    return start.startswith(tuple(PREFIXES))


def page_indices(tiff: TiffImageFile) -> Iterator[int]:
    """The other frames are thumbnails, or the levels of a pyramid."""
    for index, _ in enumerate(ImageSequence.Iterator(tiff)):
        if not (index and tiff.tag_v2.get(_SUBFILE_TYPE, 0) & _REDUCED):
            yield index


def has_later_pages(file: bytes) -> bool:
    """Whether this is a TIFF with a second page, even a damaged one. It reads only headers."""
    tiff = None
    try:
        tiff = TiffImageFile(BytesIO(file)) if is_tiff(file) else None
        return tiff is not None and len([*islice(page_indices(tiff), 2)]) > 1
    except Exception:  # Pillow raises many kinds for a damaged file
        return tiff is not None
