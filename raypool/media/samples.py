"""A picture to test with."""

from io import BytesIO

import numpy as np
from PIL import Image


def noise(size: tuple[int, int]) -> Image.Image:
    """The same pixels for the same size. In noise, no mix-up of positions goes unseen."""
    width, height = size
    pixels = np.random.default_rng(size).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def png(image: Image.Image) -> bytes:
    image.save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
