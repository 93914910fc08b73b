from itertools import product

from PIL import Image

from raypool.protocol.keys import (
    digest,
    file_key,
    fingerprint,
    first_page_key,
    key_with_options,
    later_page_key,
    scoped_name,
)
from raypool.protocol.media import Options
from tests.support.prompts import encode


def key_of(image):
    return file_key("encoder", encode(image))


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
    assert file_key("a", b"file") == file_key("a", b"file") != file_key("b", b"file")
    assert len(file_key("a", b"file")) == 64


def test_bytes_cannot_move_between_fields():
    assert digest(b"ab", b"c") != digest(b"a", b"bc")


def test_the_order_of_settings_does_not_matter():
    assert fingerprint({"a": {"x": 1, "y": 2}}) == fingerprint({"a": {"y": 2, "x": 1}})


def test_an_images_key_is_as_released_and_another_modality_has_its_own():
    assert file_key("f", b"file") == digest(b"f", b"file") != file_key("f", b"file", "video")


def test_each_option_gives_a_key_of_its_own_and_none_gives_the_files():
    options = [Options(), Options({"a": 1}), Options({"a": 2}), Options(decoding={"a": 1})]
    keys = [key_with_options("key", each) for each in options]
    assert keys[0] == "key" and len(set(keys)) == len(keys)


def test_a_uuid_is_scoped_by_api_key_and_salt():
    scopes = [(None, None), ("a", None), (None, "a"), ("a", "b"), ("ab", ""), ("\ud800", None)]
    assert len({scoped_name("uuid", *scope) for scope in scopes}) == len(scopes)


def test_each_page_has_its_own_key_for_each_way_of_drawing_it():
    firsts = [first_page_key(*each) for each in product("ab", (72, 144), (1000, 2000))]
    keys = [*firsts, *(later_page_key(first, number) for first in firsts for number in (2, 3))]
    assert len({*keys, "a", "b"}) == 24 + 2
