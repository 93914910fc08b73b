"""The one path from a file's bytes to pixels."""

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from io import BytesIO
from typing import Annotated, Any, Literal, Self

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raypool.errors import BadRequestError
from raypool.types import Modality

DECODE_POLICY = 2
"""Part of every key. Raise it when some file would decode to other pixels."""

# Pillow knows more, but some of those run other programs (EPS starts Ghostscript).
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"),
    *("JPEG2000", "ICO", "PPM", "QOI", "PCX", "PSD", "TGA"),
)

EMBEDDINGS_ARE_OFF = "this pool takes images, not embeddings; see `encoder.backend: embeddings`"

_Byte = Annotated[int, Field(ge=0, le=255, strict=True)]

register_heif_opener()


class Decoding(BaseModel):
    """vLLM's `media_io_kwargs` for images."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rgba_background_color: tuple[_Byte, _Byte, _Byte] = (255, 255, 255)
    image_mode: Literal["RGB", "RGBA", "L", "LA", "1", "P", "CMYK", "YCbCr", None] = "RGB"
    """`None` keeps the file's own."""
    image_backend: Literal["pil"] = "pil"

    @classmethod
    def of(cls, *settings: Any) -> Self:
        """Later settings override earlier ones."""
        try:
            return cls.model_validate({k: v for each in settings for k, v in dict(each).items()})
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"media_io_kwargs.image.{first['loc'][0]}: {first['msg']}"
        except (TypeError, ValueError):
            cause = "media_io_kwargs.image: expected keys and values"
        raise BadRequestError(cause, param="media_io_kwargs")


_DEFAULT = Decoding()


@dataclass(frozen=True)
class Media:
    """What a backend's `preprocess` receives."""

    data: bytes
    max_pixels: int | None = None
    _: KW_ONLY
    modality: Modality = "image"
    decoding: Decoding = _DEFAULT
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The request's own. Only a backend that `uses_model_processor` is given any."""

    def image(self) -> Image.Image:
        return load_image(self.data, self.max_pixels, decoding=self.decoding)


def limit_pillow(max_pixels: int) -> None:
    """Make Pillow's own limit agree, in a process of the pool's.

    It refuses twice this many pixels, and also sees the images that some formats nest in others.
    """
    Image.MAX_IMAGE_PIXELS = -(-max_pixels // 2)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def load_image(
    data: bytes, max_pixels: int | None = None, *, decoding: Decoding = _DEFAULT
) -> Image.Image:
    """The first frame, upright. By default it is 8-bit RGB, on white where it was transparent."""
    if not data:
        raise BadRequestError("the file is empty")
    try:
        image: Image.Image = Image.open(BytesIO(data), formats=_FORMATS)
        if max_pixels and image.width * image.height > max_pixels:  # only the header is read yet
            raise Image.DecompressionBombError
        image.load()
        return as_shown(image, decoding)
    except Image.DecompressionBombError as error:
        cause = f"more pixels than media.max_image_pixels ({max_pixels:,})" if max_pixels else error
        raise BadRequestError(str(cause)) from None
    except UnidentifiedImageError:
        if data[8:10] == b'{"':  # the header of a safetensors file
            raise BadRequestError(EMBEDDINGS_ARE_OFF) from None
        raise BadRequestError(f"not a known image format; it begins {data[:16]!r}") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise BadRequestError(f"cannot be decoded: {error}") from error


def as_shown(image: Image.Image, decoding: Decoding = _DEFAULT) -> Image.Image:
    """Upright, in 8 bits. The given image stays as it is."""
    is_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    with contextlib.suppress(Exception):  # broken metadata does not spoil the pixels
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
    if is_16_bits:
        image = _to_8_bits(image)
    if (mode := decoding.image_mode) != "RGB" or not image.has_transparency_data:
        return image if mode in (None, image.mode) else image.convert(mode)
    image = image.convert("RGBA")
    shown = Image.new("RGB", image.size, decoding.rgba_background_color)
    shown.paste(image, mask=image)
    return shown


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips instead of scaling, which turns most of a picture white."""
    values = np.asarray(image).astype(np.uint32)
    if (transparent := image.info.get("transparency")) is not None:
        values[values == transparent] = 0xFFFF
    return Image.fromarray(((values + 128) // 257).astype(np.uint8))
