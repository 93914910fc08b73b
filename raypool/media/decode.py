"""The one path from a file's bytes to pixels."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from io import BytesIO
from typing import Annotated, Any, Literal, Self

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raypool.config import Config
from raypool.core.keys import file_key
from raypool.errors import BadRequestError
from raypool.media import grey, png
from raypool.types import Key, Modality, Options

DECODE_POLICY = 2
"""Part of every key, so raising it makes all stored rows useless. See also `key_of`."""

# Pillow knows more, but some of those run other programs (EPS starts Ghostscript).
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"),
    *("JPEG2000", "ICO", "PPM", "QOI", "PCX", "PSD", "TGA"),
)

EMBEDDINGS_ARE_OFF = "this pool takes images, not embeddings; see `encoder.backend: embeddings`"

_A_PDF = "this is a PDF, not an image; send it as a `file`, an `input_file` or a `document`"

_Byte = Annotated[int, Field(ge=0, le=255, strict=True)]

register_heif_opener()


class Decoding(BaseModel):
    """vLLM's `media_io_kwargs` for images."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rgba_background_color: tuple[_Byte, _Byte, _Byte] = (255, 255, 255)
    image_mode: Literal["RGB", "RGBA", "L", "LA", "1", "P", "CMYK", "YCbCr", None] = "RGB"
    """`None` keeps the file's own."""
    image_backend: Literal["pil"] = "pil"

    def in_rgb(self) -> Self:
        """These settings for a video file's frames, which are RGB whatever `image_mode` says."""
        return self.model_copy(update={"image_mode": "RGB"})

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


def _nothing() -> None:
    pass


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
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """For a clip, which only the `vllm` backend is given: vLLM's `media_io_kwargs`."""
    on_frame: Callable[[], None] = field(default=_nothing, compare=False, repr=False)
    """A video's decoder calls it, to show that it has not hung."""

    @classmethod
    def of(cls, data: bytes, config: Config, modality: Modality, options: Options) -> Self:
        """With the pool's settings, where a request has none of its own."""
        is_image, pools = modality == "image", config.engine.media_io
        return cls(
            data,
            config.media.max_image_pixels,
            modality=modality,
            decoding=Decoding.of(pools("image"), options.decoding if is_image else {}),
            processor_kwargs=options.processor,
            sampling={} if is_image else options.decoding or pools(modality),
        )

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
        try:
            return _decode(data, max_pixels, decoding)
        except (ValueError, SyntaxError, OSError):
            if not data.startswith(png.SIGNATURE):
                raise
            return _decode(png.without_metadata(data), max_pixels, decoding)
    except Image.DecompressionBombError as error:
        cause = f"more pixels than media.max_image_pixels ({max_pixels:,})" if max_pixels else error
        raise BadRequestError(str(cause)) from None
    except UnidentifiedImageError:
        if data[8:10] == b'{"':  # the header of a safetensors file
            raise BadRequestError(EMBEDDINGS_ARE_OFF) from None
        if b"%PDF-" in data[:1024]:
            raise BadRequestError(_A_PDF) from None
        raise BadRequestError(f"not a known image format; it begins {data[:16]!r}") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise BadRequestError(f"cannot be decoded: {error}") from error


def is_image(data: bytes) -> bool:
    """Whether the file has a known format. It may still be damaged, or too large."""
    try:
        Image.open(BytesIO(data), formats=_FORMATS)
    except Exception as error:
        return not isinstance(error, UnidentifiedImageError)
    return True


def key_of(fingerprint: str, file: bytes, modality: Modality = "image") -> Key:
    """Deep grey files have keys apart, as format 1 holds rows of theirs that were scaled wrong."""
    is_grey = modality == "image" and grey.is_deep_file(file)
    return file_key(fingerprint + ":grey" * is_grey, file, modality)


def _decode(data: bytes, max_pixels: int | None, decoding: Decoding) -> Image.Image:
    image = Image.open(BytesIO(data), formats=_FORMATS)
    if max_pixels and image.width * image.height > max_pixels:  # only the header is read yet
        raise Image.DecompressionBombError
    if image.format == "PNG" and data[24:26] == png.DEEP_GREY_WITH_ALPHA:
        return as_shown(grey.with_alpha(image, data), decoding)
    top = grey.declared_top(image, data) if grey.is_deep(image) else None
    image.load()
    return as_shown(image, decoding, top)


def as_shown(
    image: Image.Image, decoding: Decoding = _DEFAULT, top: int | None = None
) -> Image.Image:
    """Upright, in 8 bits. `top` is a deep grey file's white. The given image stays as it is."""
    inverts = grey.is_negative(image)
    with contextlib.suppress(Exception):  # broken metadata does not spoil the pixels
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
    if grey.is_deep(image):
        image = grey.to_8_bits(image, top, inverts)
    if (mode := decoding.image_mode) != "RGB" or not image.has_transparency_data:
        return image if mode in (None, image.mode) else image.convert(mode)
    image = image.convert("RGBA")
    shown = Image.new("RGB", image.size, decoding.rgba_background_color)
    shown.paste(image, mask=image)
    return shown
