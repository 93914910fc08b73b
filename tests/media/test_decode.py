import numpy as np
import pytest
from PIL import Image

from raypool import BadRequestError, load_image
from raypool.media.samples import noise
from tests.support.prompts import encode


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"])
def test_common_formats_decode_to_rgb(format):
    image = load_image(encode(Image.new("RGB", (32, 16), (200, 30, 30)), format))
    assert (image.mode, image.size) == ("RGB", (32, 16))
    assert image.getpixel((5, 5)) == pytest.approx((200, 30, 30), abs=6)


def test_a_rotated_photo_is_upright():
    upright, exif = noise((8, 4)), Image.Exif()
    exif[0x0112] = 6
    stored = encode(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert load_image(stored).tobytes() == upright.tobytes()


def test_transparency_is_white():
    assert (
        load_image(encode(Image.new("RGBA", (2, 2), (9, 9, 9, 0)))).getpixel((0, 0)) == (255,) * 3
    )
    assert (
        load_image(encode(Image.new("L", (2, 2), 7), transparency=7)).getpixel((0, 0)) == (255,) * 3
    )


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
