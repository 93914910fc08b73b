"""`--media-io-kwargs`, and what a request may set under `--trust-request-mm-kwargs`."""

from io import BytesIO

import pytest
from PIL import Image

from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    encode,
    picture,
    user,
)
from tests.support.routes import BATCH, CHAT, RESPONSES, ask
from tests.support.wire import RENDER, refusal

pytestmark = pytest.mark.slow

SMALL = {"mm_processor_kwargs": {"size": {"shortest_edge": 1024, "longest_edge": 8192}}}


def on(colour):
    return {"media_io_kwargs": {"image": {"rgba_background_color": colour}}}


def test_the_same_file_at_two_sizes_is_two_entries(server, stock_qwen):
    messages, before = [user(picture(91, (192, 128)))], server.stats()
    answers = [server.chat(messages, **GREEDY, **size) for size in ({}, SMALL) * 2]
    after = server.stats()

    for answer, size in zip(answers, ({}, SMALL) * 2, strict=True):
        assert_same(answer, stock_qwen.remembered(messages, **GREEDY, **size))
    assert answers[0]["usage"]["prompt_tokens"] > answers[1]["usage"]["prompt_tokens"]
    assert after["cache"]["entries"] - before["cache"]["entries"] == 2
    assert after["images_encoded"] - before["images_encoded"] == 2
    full, small = (server.call(RENDER, messages=messages, **size) for size in ({}, SMALL))
    assert full["features"]["mm_hashes"] != small["features"]["mm_hashes"]


@pytest.mark.parametrize("route", [CHAT, BATCH, RESPONSES, "/tokenize"])
def test_every_route_with_the_field_obeys_it(server, stock_qwen, route):
    file = picture(92, (192, 128))
    small = ask(server, route, file, **SMALL)
    assert small == ask(stock_qwen, route, file, **SMALL) != ask(server, route, file)


def test_the_background_is_the_servers_unless_the_request_has_its_own(server, pool, stock_qwen):
    (faded := Image.open(BytesIO(picture(93, (96, 64))))).putalpha(100)
    messages = [user(encode(faded))]
    blue, red = (stock_qwen.chat(messages, **GREEDY, **io) for io in ({}, on([255, 0, 0])))
    assert_same_check_fails(blue, red)
    assert_same(server.chat(messages, **GREEDY), blue)
    assert_same(server.chat(messages, **GREEDY, **on([255, 0, 0])), red)
    assert pool.chat(messages, max_tokens=1, **on([0, 0, 255])).trace.sources == ["hit"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (on("red"), "rgba_background_color"),
        ({"media_io_kwargs": {"image": {"colour": 1}}}, "colour"),
        ({"mm_processor_kwargs": {"size": "big"}}, "image 1"),
    ],
)
def test_a_bad_option_is_a_400_and_spoils_no_other_request(server, fields, cause):
    messages = [user(picture(94, (96, 64)))]
    assert cause in refusal(server.post(messages, **fields))
    assert server.chat(messages, max_tokens=1)["choices"]
