"""Walks an image in strips, so that converting a large one needs no further whole copies."""

from collections.abc import Iterator

from PIL import Image

_STRIP_PIXELS = 1 << 22


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yield each strip's first row number, and the strip. A small image is yielded whole."""
    rows = max(1, _STRIP_PIXELS // image.width)
    if image.height <= rows:
        yield 0, image
        return
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))
