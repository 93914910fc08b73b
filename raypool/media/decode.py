"""Decodes an image file into pixels, and defines `Media`, the input of an encoder backend."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from io import BytesIO
from typing import Annotated, Any, Literal, Self

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH
from pillow_heif import register_heif_opener
from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError

from raypool.config import Config
from raypool.errors import BadRequestError
from raypool.media import grey, png
from raypool.media.multiframe import is_animated
from raypool.media.strips import strips
from raypool.media.tiff import has_later_pages
from raypool.protocol.keys import file_key
from raypool.protocol.media import Key, Modality, Options

DECODE_POLICY = 2
"""The version of the decoding rules. It is part of every key, so raising it invalidates all stored
embeddings. See also `key_of`."""

# Pillow knows more formats, but some of them run other programs (EPS starts Ghostscript).
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"),
    *("JPEG2000", "ICO", "PPM", "QOI", "PCX", "PSD", "TGA"),
)

_READ_LAZILY = "JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP"
"""The formats whose header Pillow can read alone. Merely opening some other formats, such as ICO
and GIF, allocates memory for all of their pixels."""

_BYTES_PER_PIXEL = 10
"""The peak memory of decoding: at most two whole copies of the image, plus a margin."""
_COSTLY_FORMATS = {"CMYK": 12, "TIFF": 12, "AVIF": 20, "WEBP": 21, "JPEG2000": 29}
"""The bytes for each pixel in the formats and modes whose decoders need more memory."""
_BYTES_PER_LINE = 64
"""The extra memory for each row and each column: Pillow's pointers, and the weights of a resize."""

_BLOCK_BYTES = 64 << 20
"""The size of the blocks that Pillow allocates. glibc returns a freed block of this size to the
system, but may keep blocks of Pillow's smaller default size."""

EMBEDDINGS_ARE_OFF = "this pool takes images, not embeddings; see `encoder.backend: embeddings`"

_AS_A_DOCUMENT = "send it as a `file`, an `input_file` or a `document`"

_Byte = Annotated[int, Field(ge=0, le=255, strict=True)]

register_heif_opener()


class Decoding(BaseModel):
    """The settings for decoding an image, which are vLLM's `media_io_kwargs` for images."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rgba_background_color: tuple[_Byte, _Byte, _Byte] = (255, 255, 255)
    image_mode: Literal["RGB", "RGBA", "L", "LA", "1", "P", "CMYK", "YCbCr", None] = "RGB"
    """`None` keeps the file's own mode."""
    image_backend: Literal["pil"] = "pil"

    def in_rgb(self) -> Self:
        """A copy for decoding a video file's frames, which are RGB whatever `image_mode` says."""
        return self.model_copy(update={"image_mode": "RGB"})

    @classmethod
    def of(cls, *settings: Any) -> Self:
        """Merge and validate several mappings of settings. Later ones override earlier ones."""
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
    """One item's file and its decoding settings, as a backend's `preprocess` receives them."""

    data: bytes
    max_pixels: int | None = None
    _: KW_ONLY
    max_bytes: int | None = None
    """The most memory that decoding an image may take."""
    modality: Modality = "image"
    decoding: Decoding = _DEFAULT
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The request's `mm_processor_kwargs`. Empty unless the backend sets `uses_model_processor`."""
    among: int = 1
    """Process the image as one of this many. Only the `vllm` backend gets more than 1."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's `media_io_kwargs` for a video or an audio clip. Only the `vllm` backend gets clips."""
    on_frame: Callable[[], None] = field(default=_nothing, compare=False, repr=False)
    """A video decoder calls this for each frame, to show that the decoder has not hung."""

    @classmethod
    def of(cls, data: bytes, config: Config, modality: Modality, options: Options) -> Self:
        """Build a `Media` from a request's options, with the pool's settings as the defaults."""
        is_image, pools = modality == "image", config.engine.media_io
        return cls(
            data,
            config.media.max_image_pixels,
            max_bytes=config.media.max_image_memory,
            modality=modality,
            decoding=Decoding.of(pools("image"), options.decoding if is_image else {}),
            processor_kwargs=options.processor,
            among=options.among,
            sampling={} if is_image else options.decoding or pools(modality),
        )

    def image(self) -> Image.Image:
        return load_image(
            self.data, self.max_pixels, decoding=self.decoding, max_bytes=self.max_bytes
        )


def limit_pillow(max_pixels: int) -> None:
    """Set Pillow's process-wide pixel limit to `max_pixels`. Only raypool's processes call this.

    Pillow refuses an image at twice its `MAX_IMAGE_PIXELS`. Its check also covers the images that
    some formats nest inside others.
    """
    Image.MAX_IMAGE_PIXELS = -(-max_pixels // 2)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    Image.core.set_block_size(_BLOCK_BYTES)  # type: ignore[attr-defined]


def load_image(
    data: bytes,
    max_pixels: int | None = None,
    *,
    decoding: Decoding = _DEFAULT,
    max_bytes: int | None = None,
) -> Image.Image:
    """Decode a still image, and turn it upright.

    By default the result is 8-bit RGB, and transparent areas become white.
    """
    if not data:
        raise BadRequestError("the file is empty")
    if has_later_pages(data):
        raise BadRequestError(f"this TIFF has several pages, or has lost them; {_AS_A_DOCUMENT}")
    if is_animated(data):
        raise BadRequestError(
            "this is an animation; send it as a video, or send the frames that you want as images"
        )
    try:
        try:
            return _decode(data, max_pixels, max_bytes, decoding)
        except (ValueError, SyntaxError, OSError) as error:
            if isinstance(error, BadRequestError) or not data.startswith(png.SIGNATURE):
                raise
            return _decode(png.without_metadata(data), max_pixels, max_bytes, decoding)
    except BadRequestError:
        raise
    except Image.DecompressionBombError as error:
        cause = f"more pixels than media.max_image_pixels ({max_pixels:,})" if max_pixels else error
        raise BadRequestError(str(cause)) from None
    except UnidentifiedImageError:
        if data[8:10] == b'{"':  # the header of a safetensors file
            raise BadRequestError(EMBEDDINGS_ARE_OFF) from None
        if is_pdf(data):
            raise BadRequestError(f"this is a PDF, not an image; {_AS_A_DOCUMENT}") from None
        raise BadRequestError(f"not a known image format; it begins {data[:16]!r}") from None
    # Pillow's decoders raise many kinds of exception for a damaged file.
    except Exception as error:
        raise BadRequestError(f"cannot be decoded: {error}") from error


def is_image(data: bytes) -> bool:
    """Whether the file has a known format. It may still be damaged, or too large."""
    try:
        Image.open(BytesIO(data), formats=_FORMATS)
    except Exception as error:
        return not isinstance(error, UnidentifiedImageError)
    return True


def declared_size(data: bytes) -> tuple[int, int] | None:
    """The width and height in an image's header, if those can be read without decoding it."""
    Image.init()
    for name in _READ_LAZILY:
        # `Image.open` would apply Pillow's pixel limit, which equals the pool's limit only in a
        # preprocessor.
        read_header, has_signature = Image.OPEN[name]
        with contextlib.suppress(Exception):  # the decoder will report the fault later
            if has_signature and has_signature(data[:16]):
                return read_header(BytesIO(data), "").size
    return None


def is_pdf(start: bytes) -> bool:
    """Whether a file with these first bytes is a PDF.

    As in PDF viewers, other bytes may come before the header, unless they make the file an image.
    """
    at = start.find(b"%PDF-", 0, 1024)
    return at == 0 or (at > 0 and not is_image(start))


def key_of(fingerprint: str, file: bytes, modality: Modality = "image") -> Key:
    """Compute a file's key.

    A file that an earlier release decoded wrongly gets a different key now, so that its old stored
    embeddings are not served. Storage format 1 scaled greyscale images of more than 8 bits wrongly.
    Formats 1 and 2 read only the first page of a TIFF, and the first frame of an animation.
    """
    if modality == "image":
        fingerprint += ":grey" * grey.is_deep_file(file) + ":pages" * has_later_pages(file)
        fingerprint += ":frames" * is_animated(file)
    return file_key(fingerprint, file, modality)


def _decode(
    data: bytes, max_pixels: int | None, max_bytes: int | None, decoding: Decoding
) -> Image.Image:
    opened = Image.open(BytesIO(data), formats=_FORMATS)
    if max_pixels and opened.width * opened.height > max_pixels:  # only the header is read yet
        raise Image.DecompressionBombError
    if max_bytes:
        _check_memory(opened, max_bytes)
    image: Image.Image
    if opened.format == "PNG" and data[24:26] == png.DEEP_GREY_WITH_ALPHA:
        image, top = grey.with_alpha(opened, data), None
    else:
        image, top = opened, grey.declared_top(opened, data) if grey.is_deep(opened) else None
        image.load()
    del opened  # so that each step below can free the previous image
    inverts = grey.is_negative(image)
    image = _upright(image)
    return _in_8_bits(image, decoding, top, inverts)


def _check_memory(image: Image.Image, max_bytes: int) -> None:
    width, height = image.size
    per_pixel = max(
        _COSTLY_FORMATS.get(each or "", _BYTES_PER_PIXEL) for each in (image.format, image.mode)
    )
    tags = getattr(image, "tag_v2", {})  # a TIFF's tile may be larger than its image
    held = max(width * height, tags.get(TILEWIDTH, 0) * tags.get(TILELENGTH, 0))
    if per_pixel * held + _BYTES_PER_LINE * (width + height) > max_bytes:
        limit = f"media.max_image_memory ({ByteSize(max_bytes).human_readable()})"
        pixels = f"{width:,} x {height:,} pixels of {image.format}"
        raise BadRequestError(f"decoding {pixels} may take more than {limit}")


def as_shown(image: Image.Image, decoding: Decoding = _DEFAULT) -> Image.Image:
    """Return the image upright and with 8 bits per channel. The given image is not changed."""
    return _in_8_bits(_upright(image), decoding, None, grey.is_negative(image))


def _upright(image: Image.Image) -> Image.Image:
    with contextlib.suppress(Exception):  # broken metadata does not spoil the pixels
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def _in_8_bits(
    image: Image.Image, decoding: Decoding, top: int | None, inverts: bool
) -> Image.Image:
    """`top` is the value of white in a greyscale file of more than 8 bits."""
    if grey.is_deep(image):
        image = grey.to_8_bits(image, top, inverts)
    if (mode := decoding.image_mode) != "RGB" or not image.has_transparency_data:
        return image if mode in (None, image.mode) else image.convert(mode)
    shown = Image.new("RGB", image.size, decoding.rgba_background_color)
    for row, strip in strips(image):
        with_alpha = strip.convert("RGBA")
        shown.paste(with_alpha, (0, row), with_alpha)
    return shown
