import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from raypool import BadRequestError, load_image
from raypool.config import MediaConfig
from raypool.media.decode import declared_size, key_of
from raypool.media.limits import Allowance
from raypool.media.samples import noise
from raypool.media.sources import read
from raypool.protocol.keys import file_key
from tests.support.prompts import encode


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"])
def test_common_formats_decode_to_rgb(format):
    image = load_image(encode(Image.new("RGB", (32, 16), (200, 30, 30)), format))
    assert (image.mode, image.size) == ("RGB", (32, 16))
    assert image.getpixel((5, 5)) == pytest.approx((200, 30, 30), abs=6)


def test_16_bit_grey_is_scaled():
    file = encode(Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], dtype=np.uint16)))
    assert np.asarray(load_image(file))[0, :, 0].tolist() == [0, 128, 255]


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def with_chunk(file, extra, at=33):
    return file[:at] + extra + file[at:]


def grey(values, dtype=np.uint16, format="PNG", **options):
    return encode(Image.fromarray(np.array([values], dtype)), format, **options)


def grey_with_alpha(*pairs):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", len(pairs), 1, 16, 4, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + np.array(pairs, ">u2").tobytes()))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


RAMP, DIM = [0, 128, 255], [0, 16, 64]
DEEP = {
    "8 bits in 16": (grey([0, 128, 255]), RAMP),
    "10 bits": (grey([0, 513, 1023]), RAMP),
    "12 bits": (grey([0, 2056, 4095]), RAMP),
    "14 bits": (grey([0, 8224, 16383]), RAMP),
    "12 bits declared": (with_chunk(grey([0, 257, 1023]), chunk(b"sBIT", b"\x0c")), DIM),
    "declared, then scaled": (with_chunk(grey([0, 4112, 16383]), chunk(b"sBIT", b"\x0c")), DIM),
    "with alpha": (grey_with_alpha((0, 0xFFFF), (2056, 0xFFFF), (0, 0)), RAMP),
    "a transparent value": (grey([0, 2056, 60000], transparency=60000), RAMP),
    "TIFF": (grey([0, 2056, 4095], format="TIFF"), RAMP),
    "TIFF declared": (grey([0, 257, 1023], format="TIFF", tiffinfo={281: 4095}), DIM),
    "32-bit TIFF": (grey([0, 2056, 4095], np.int32, "TIFF"), RAMP),
    "signed": (grey([-1024, 1032, 3071], np.int32, "TIFF"), RAMP),
    "floats": (grey([np.nan, 0.502, 1], np.float32, "TIFF"), RAMP),
    "floats past 1": (grey([-1, 0.004, 1], np.float32, "TIFF"), RAMP),
    "floats without data": (grey([-3.4e38, 2.51, 5], np.float32, "TIFF"), RAMP),
    "padded": (grey([-32768, 2056, 4095], np.int32, "TIFF"), RAMP),
    "0 is white": (grey([4095, 2039, 0], format="TIFF", tiffinfo={262: 0}), RAMP),
    "PGM": (grey([0, 2056, 4095], format="PPM"), RAMP),
    "PGM declared": (b"P5 3 1 4095 " + np.array([0, 25, 100], ">u2").tobytes(), [0, 2, 6]),
    "JPEG 2000": (grey([0, 2056, 4095], format="JPEG2000"), RAMP),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_grey_is_shown_at_its_own_depth_and_has_a_new_key(name):
    file, expected = DEEP[name]
    assert np.asarray(load_image(file))[0, :, 0].tolist() == expected
    assert key_of("f", file) != file_key("f", file)


def test_deep_grey_in_heif_is_scaled_by_its_decoder():
    file = encode(Image.fromarray(np.full((64, 64), 0x4040, np.uint16)), "HEIF")
    assert load_image(file).getpixel((5, 5)) == pytest.approx((64, 64, 64), abs=3)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM", "JPEG2000", "JPEG"])
def test_other_files_keep_their_released_keys(format):
    file = grey([0, 1, 2], np.uint8, format)
    assert key_of("f", file) == file_key("f", file)


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(1_100_000))),
        chunk(b"iTXt", b"note\0\1\0\0\0" + zlib.compress(bytes(1_100_000))),
        chunk(b"iCCP", b"name\0\0" + zlib.compress(bytes(1_100_000))),
        chunk(b"tEXt", b"note\0text")[:-1] + b"?",
        chunk(b"pHYs", b"\0"),
        chunk(b"sBIT", b"\7\7\7")[:-1] + b"?",
    ],
    ids=["text", "international text", "profile", "checksum", "short", "depth"],
)
def test_a_pngs_metadata_never_spoils_its_pixels(extra, at):
    file = encode(noise((8, 4)))
    assert load_image(with_chunk(file, extra, at)).tobytes() == load_image(file).tobytes()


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


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_no_image_and_finds_no_stored_rows(format):
    first, second = noise((64, 48)), Image.new("RGB", (64, 48), "blue")
    file = encode(first, format, save_all=True, append_images=[second], comment=b"made, twice!")
    with pytest.raises(BadRequestError, match="an animation; send it as a video"):
        load_image(file)
    assert key_of("model", file) != file_key("model", file, "image")

    still = encode(first, format, save_all=True, duration=100, loop=0)
    assert load_image(still).size == (64, 48)
    for each in (still, *(still[:length] for length in range(40))):
        assert key_of("model", each) == file_key("model", each, "image")


def test_an_animation_with_a_stray_byte_or_another_brand_is_no_image_either():
    first, later = noise((8, 8)), {"save_all": True, "append_images": [noise((8, 8)).rotate(90)]}
    still, avif = encode(first, "GIF"), encode(first, "AVIF", **later)
    second_frame = still[still.index(b",\0\0\0\0") :]
    stray = still.removesuffix(b";") + b"\0" + second_frame
    assert Image.open(BytesIO(stray)).n_frames == 2
    for file in (stray, avif.replace(b"ftypavis", b"ftypavif")):
        with pytest.raises(BadRequestError, match="an animation"):
            load_image(file)


def test_a_phones_jpeg_with_a_second_picture_is_an_image():
    file = encode(noise((8, 8)), "MPO", save_all=True, append_images=[noise((4, 4))])
    assert load_image(file).size == (8, 8)


def test_a_tiff_of_several_pages_is_no_image_and_finds_no_stored_rows():
    file = encode(noise((8, 8)), "TIFF", save_all=True, append_images=[noise((9, 9))])
    for each in (file, file[:-300]):
        with pytest.raises(BadRequestError, match=r"several pages.*; send it as a `file`"):
            load_image(each)
        assert key_of("model", each) != file_key("model", each, "image")


@pytest.mark.parametrize("tags", [{254: 1}, {254: 4}, {255: 2}], ids=str)
def test_a_tiff_with_a_thumbnail_or_a_mask_is_an_image(tags):
    thumbnails = {"save_all": True, "append_images": [noise((2, 2))], "tiffinfo": tags}
    file = encode(noise((8, 8)), "TIFF", **thumbnails)
    assert np.array_equal(load_image(file), noise((8, 8)))
    assert key_of("model", file) == file_key("model", file, "image")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "I;16", "F"])
def test_an_image_looks_the_same_whole_and_in_strips(mode, monkeypatch):
    values = np.random.default_rng(0).integers(0, 256, (37, 20, 4), np.uint8)
    image = Image.fromarray(values)
    if mode in ("I;16", "F"):  # whose range only the last rows tell
        ramp = np.arange(37, dtype=np.uint16)[:, None] * values[..., 0].astype(np.uint16)
        image = Image.fromarray(ramp if mode == "I;16" else ramp.astype(np.float32) / -7)
    file = encode(image.convert(mode), "TIFF" if mode == "F" else "PNG")
    whole = load_image(file)
    monkeypatch.setattr("raypool.media.strips._STRIP_PIXELS", 100)
    assert np.array_equal(load_image(file), whole) and np.std(whole) > 10


def test_the_memory_limit_weighs_the_format_and_is_checked_from_the_header():
    image, limit = noise((400, 300)), 1_300_000
    assert load_image(encode(image), max_bytes=limit).size == image.size
    for file in (encode(image, "WEBP"), encode(noise((400, 320)))[:60], encode(noise((30_000, 1)))):
        with pytest.raises(BadRequestError, match=r"more than media\.max_image_memory \(1\.2MiB"):
            load_image(file, max_bytes=limit)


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


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "ICO"])
def test_a_size_is_declared_only_where_reading_it_decodes_nothing(format):
    Image.new("RGB", (64, 48)).save(file := BytesIO(), format)
    assert declared_size(file.getvalue()) == (None if format == "ICO" else (64, 48))
    assert declared_size(file.getvalue()[:12]) is None


def test_a_declared_size_may_pass_pillows_own_limit(monkeypatch):
    file = encode(Image.new("RGB", (64, 48)), "JPEG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    assert declared_size(file) == (64, 48)
