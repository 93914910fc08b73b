from PIL import Image

from raypool.core.keys import digest, fingerprint, image_key
from tests.support.prompts import encode


def key_of(image):
    return image_key("encoder", encode(image))


def test_one_pixel_buffer_in_two_shapes_has_two_keys():
    pixels = bytes(range(250)) * 18
    assert key_of(Image.frombytes("L", (30, 150), pixels)) != key_of(
        Image.frombytes("L", (150, 30), pixels)
    )


def test_equal_indices_under_two_palettes_have_two_keys():
    red, blue = Image.new("P", (8, 8)), Image.new("P", (8, 8))
    red.putpalette([255, 0, 0])
    blue.putpalette([0, 0, 255])
    assert red.tobytes() == blue.tobytes()
    assert key_of(red) != key_of(blue)


def test_a_key_is_a_whole_digest_of_the_file_and_the_encoder():
    assert image_key("a", b"file") == image_key("a", b"file") != image_key("b", b"file")
    assert len(image_key("a", b"file")) == 64


def test_bytes_cannot_move_between_fields():
    assert digest(b"ab", b"c") != digest(b"a", b"bc")


def test_the_order_of_settings_does_not_matter():
    assert fingerprint({"a": {"x": 1, "y": 2}}) == fingerprint({"a": {"y": 2, "x": 1}})
