"""The one path from a file's bytes to pixels."""

import contextlib
import warnings
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from raypool.errors import BadRequestError

DECODE_POLICY = 2
"""Part of every key. Raise it when some file would decode to other pixels."""

# Pillow knows more, but some of those run other programs (EPS starts Ghostscript).
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"),
    *("JPEG2000", "ICO", "PPM", "QOI", "PCX", "PSD", "TGA"),
)

EMBEDDINGS_ARE_OFF = "this pool takes images, not embeddings; see `encoder.backend: embeddings`"

register_heif_opener()


@dataclass(frozen=True)
class Media:
    """What a backend's `preprocess` receives."""

    data: bytes
    max_pixels: int | None = None

    def image(self) -> Image.Image:
        return load_image(self.data, self.max_pixels)


def limit_pillow(max_pixels: int) -> None:
    """Make Pillow's own limit agree, in a process of the pool's.

    It refuses twice this many pixels, and also sees the images that some formats nest in others.
    """
    Image.MAX_IMAGE_PIXELS = -(-max_pixels // 2)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def load_image(data: bytes, max_pixels: int | None = None) -> Image.Image:
    """The first frame as 8-bit RGB: upright, and on white where it was transparent."""
    if not data:
        raise BadRequestError("the file is empty")
    try:
        image: Image.Image = Image.open(BytesIO(data), formats=_FORMATS)
        if max_pixels and image.width * image.height > max_pixels:  # only the header is read yet
            raise Image.DecompressionBombError
        image.load()
        return as_shown(image)
    except Image.DecompressionBombError as error:
        cause = f"more pixels than media.max_image_pixels ({max_pixels:,})" if max_pixels else error
        raise BadRequestError(str(cause)) from None
    except UnidentifiedImageError:
        if data[8:10] == b'{"':  # the header of a safetensors file
            raise BadRequestError(EMBEDDINGS_ARE_OFF) from None
        raise BadRequestError(f"not a known image format; it begins {data[:16]!r}") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise BadRequestError(f"cannot be decoded: {error}") from error


def as_shown(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB. The given image stays as it is."""
    is_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    with contextlib.suppress(Exception):  # broken metadata does not spoil the pixels
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
    if is_16_bits:
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips instead of scaling, which turns most of a picture white."""
    values = np.asarray(image).astype(np.uint32)
    if (transparent := image.info.get("transparency")) is not None:
        values[values == transparent] = 0xFFFF
    return Image.fromarray(((values + 128) // 257).astype(np.uint8))
