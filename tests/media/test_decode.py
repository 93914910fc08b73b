from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from raypool import BadRequestError, load_image
from raypool.config import MediaConfig
from raypool.media.limits import Allowance
from raypool.media.samples import noise
from raypool.media.sources import read
from tests.support.prompts import encode


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"])
def test_common_formats_decode_to_rgb(format):
    image = load_image(encode(Image.new("RGB", (32, 16), (200, 30, 30)), format))
    assert (image.mode, image.size) == ("RGB", (32, 16))
    assert image.getpixel((5, 5)) == pytest.approx((200, 30, 30), abs=6)


def test_16_bit_grey_is_scaled():
    file = encode(Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], dtype=np.uint16)))
    assert np.asarray(load_image(file))[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "not a known image format; it begins b'<html>"),
        (encode(noise((64, 64)), "JPEG")[:-128], "cannot be decoded: .*truncated"),
    ],
    ids=["empty", "html", "truncated"],
)
def test_a_broken_file_names_its_cause(file, cause):
    with pytest.raises(BadRequestError, match=cause):
        load_image(file)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_upright(orientation, format):
    upright = Image.new("RGB", (64, 32))
    upright.paste("white", (0, 0, 16, 16))
    turn = Image.Transpose
    undo = [None, turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
    undo = [*undo, turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270][orientation - 1]
    (exif := Image.Exif())[0x0112] = orientation
    stored = upright if undo is None else upright.transpose(undo)
    decoded = load_image(encode(stored, format, exif=exif.tobytes()))
    assert decoded.size == upright.size
    assert np.abs(np.asarray(decoded, int) - np.asarray(upright, int)).mean() < 3


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
def test_broken_exif_is_ignored(exif):
    broken, clean = (encode(noise((8, 4)), "JPEG", exif=each) for each in (exif, b""))
    assert load_image(broken).tobytes() == load_image(clean).tobytes()


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), {}, (255, 127, 127)),
        ("LA", (0, 128), {}, (127, 127, 127)),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("RGB", (1, 2, 4), {"transparency": (1, 2, 3)}, (1, 2, 4)),
        ("L", 7, {"transparency": 7}, (255, 255, 255)),
        ("P", (9, 9, 9), {"transparency": 0}, (255, 255, 255)),
    ],
)
def test_transparency_is_composited_on_white(mode, colour, options, expected):
    file = encode(Image.new(mode, (2, 2), colour), **options)
    assert load_image(file).getpixel((0, 0)) == expected


@pytest.mark.parametrize(("mode", "colour"), [("L", 90), ("CMYK", (165, 165, 165, 0))])
def test_grey_and_cmyk_jpegs_are_rgb(mode, colour):
    image = load_image(encode(Image.new(mode, (8, 8), colour), "JPEG"))
    assert image.mode == "RGB" and image.getpixel((0, 0)) == pytest.approx((90,) * 3, abs=2)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_an_animation_is_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    file = encode(first, format, save_all=True, append_images=[second])
    assert load_image(file).getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=6)


def test_the_pixel_limit_is_checked_from_the_header():
    file = encode(noise((40, 30)))
    assert load_image(file, 1200).size == (40, 30)
    with pytest.raises(BadRequestError, match=r"more pixels than media\.max_image_pixels \(1,199"):
        load_image(file[:60], 1199)


async def test_a_pil_image_decodes_as_its_file_does():
    (exif := Image.Exif())[0x0112] = 6
    grey = Image.fromarray(np.full((4, 8), 30000, ">u2"))
    pgm = b"P5 8 4 65535\n" + grey.tobytes()
    for file in (encode(noise((30, 10)), "JPEG", exif=exif), encode(grey, "TIFF"), pgm):
        copy = await read(Image.open(BytesIO(file)), Allowance(MediaConfig()))
        assert np.array_equal(load_image(copy), load_image(file))
    assert load_image(pgm).getpixel((0, 0)) == load_image(copy).getpixel((0, 0)) == (117,) * 3
