"""Converts "deep" greyscale images, which have more than 8 bits, to 8 bits.

X-rays and depth maps are such images. Pillow's own conversion clips their values, which turns most
of a picture white. Scaling by the range of the data type fails too: 12 bits that are stored in 16
would be nearly black.
"""

from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile

from raypool.media import png
from raypool.media.strips import strips

_USUAL_BITS = (8, 10, 12, 14, *range(16, 33))
_TIFF_BITS, _TIFF_COLOURS, _TIFF_MAX = 258, 262, 281
_NO_DATA = -(2**15)
"""Values at or below this one mean "no data", such as the area outside a scan or a map."""
_JPEG_2000_HEADER, _JPEG_2000_BITS_AT = b"\xff\x4f\xff\x51", 42
_MAY_BE_DEEP = (b"II", b"MM", b"P2", b"P5", b"Pf", b"\xff\x4f", b"\0\0\0\x0cjP")


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_deep_file(data: bytes) -> bool:
    """Whether a file is a greyscale image of more than 8 bits. Only the header is read."""
    if data.startswith(png.SIGNATURE):
        return data[24:26] in (png.DEEP_GREY, png.DEEP_GREY_WITH_ALPHA)
    if data.startswith(_MAY_BE_DEEP):
        with suppress(Exception):  # the decoder will report the fault later
            return is_deep(Image.open(BytesIO(data), formats=("TIFF", "PPM", "JPEG2000")))
    return False


def declared_top(image: ImageFile, data: bytes) -> int | None:
    """The value of white, if the file declares one. Call this before `image.load()`."""
    if image.format == "PNG":
        bits = next((chunk[8] for kind, chunk in png.chunks(data) if kind == b"sBIT"), 0)
        return 2**bits - 1 if bits else None
    if image.format == "TIFF":
        tags = image.getexif()
        most = tags.get(_TIFF_MAX)  # some writers leave this tag at its default for 8 bits
        is_telling = isinstance(most, int) and most > 0xFF and image.mode != "F"
        return 4095 if tags.get(_TIFF_BITS) == 12 else most if is_telling else None
    # Pillow scales the remaining formats up to 16 bits.
    if image.format == "JPEG2000":
        return 0xFFFF if data[data.find(_JPEG_2000_HEADER) + _JPEG_2000_BITS_AT] < 15 else None
    if image.format != "PPM":
        return 0xFFFF
    args = image.tile[0].args
    return 0xFFFF if image.mode == "I" and isinstance(args, tuple) and args[1] != 0xFFFF else None


def is_negative(image: Image.Image) -> bool:
    """Whether 0 means white in this image. Pillow inverts such a file only if it has 8 bits."""
    return image.format == "TIFF" and image.getexif().get(_TIFF_COLOURS) == 0


def to_8_bits(image: Image.Image, top: int | None = None, inverts: bool = False) -> Image.Image:
    """Scale a deep greyscale image to 8 bits. `top` is the declared value of white, if any.

    Black is 0, or the lowest value if that is negative. Transparent pixels become white.
    """
    clear = image.info.get("transparency", np.nan)
    black = min(np.nanmin(_values(strip, clear), initial=0) for _, strip in strips(image))

    def above_black() -> Iterator[tuple[int, Image.Image, NDArray[np.float32]]]:
        for row, strip in strips(image):
            yield row, strip, np.nan_to_num(_values(strip, clear) - black)

    most = max(float(values.max()) for *_, values in above_black())
    # A file whose values exceed its declared depth has been scaled to fill its data type.
    if top:
        white = top if most <= top else max(most, 0xFFFF)
    elif image.mode == "F" and (most <= 1 or any((each % 1).any() for *_, each in above_black())):
        white = max(most, 1)
    else:
        white = next((2**n - 1 for n in _USUAL_BITS if most < 2**n), most)
    shown = Image.new("L", image.size)
    for row, strip, values in above_black():
        values *= 255 / white
        levels = 255 - values if inverts else values
        levels[np.asarray(strip, np.float32) == clear] = 255
        shown.paste(Image.fromarray(levels.round().astype(np.uint8)), (0, row))
    return shown


def _values(image: Image.Image, clear: float) -> NDArray[np.float32]:
    """The pixels as floats, with NaN where a pixel is transparent or has no data."""
    values = np.array(image, np.float32)
    values[(values == clear) | ~np.isfinite(values) | (values <= _NO_DATA)] = np.nan
    return values


def with_alpha(image: ImageFile, data: bytes) -> Image.Image:
    """Decode a PNG of 16-bit grey and alpha to 8 bits. `image` must not be loaded yet.

    Pillow alone would keep only the high byte of each value.
    """
    image.tile = [tile._replace(args="RGBA") for tile in image.tile]  # also 4 bytes per pixel
    grey, alpha = Image.new("I;16", image.size), image.getchannel("B")  # alpha's high byte
    for row, strip in strips(image):
        values = np.asarray(strip).view(">u2")[..., 0]
        grey.paste(Image.fromarray(values.astype(np.uint16)), (0, row))
    info, top = image.info, declared_top(image, data)
    image.close()
    shown = to_8_bits(grey, top)
    shown.putalpha(alpha)
    shown.info = info
    return shown
