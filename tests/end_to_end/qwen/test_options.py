"""`--media-io-kwargs`, and what a request may set under `--trust-request-mm-kwargs`."""

from io import BytesIO

import pytest
from PIL import Image

from tests.support.checkpoints import QWEN_TEMPLATE
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    data_uri,
    encode,
    picture,
    user,
)
from tests.support.routes import BATCH, CHAT, RESPONSES, ask
from tests.support.wire import GENERATE, RENDER, refusal, with_features

pytestmark = pytest.mark.slow

SMALL = {"mm_processor_kwargs": {"size": {"shortest_edge": 1024, "longest_edge": 8192}}}


def on(colour):
    return {"media_io_kwargs": {"image": {"rgba_background_color": colour}}}


def faded(seed):
    (image := Image.open(BytesIO(picture(seed, (192, 128))))).putalpha(100)
    return encode(image)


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
    messages = [user(faded(93))]
    blue, red = (stock_qwen.chat(messages, **GREEDY, **io) for io in ({}, on([255, 0, 0])))
    assert_same_check_fails(blue, red)
    assert_same(server.chat(messages, **GREEDY), blue)
    assert_same(server.chat(messages, **GREEDY, **on([255, 0, 0])), red)
    assert pool.chat(messages, max_tokens=1, **on([0, 0, 255])).trace.sources == ["hit"]


@pytest.mark.parametrize("options", [SMALL, on([255, 0, 0])], ids=["processor", "decoder"])
def test_generate_applies_them_to_its_content_parts_and_not_to_its_features(
    server, stock_qwen, options
):
    first, second = faded(95), faded(96)

    def request_for(each):
        """The first image as its features, and the second as a marker and a file."""
        both = each.call(RENDER, messages=[user(first, "and", second)], **GREEDY)
        at, token_ids = both["features"]["mm_placeholders"]["image"][1], both["token_ids"]
        del token_ids[at["offset"] + 1 : at["offset"] + at["length"]]
        features = each.call(RENDER, messages=[user(first)])["features"]
        parts = [{"type": "image_url", "url": data_uri(second)}]
        return both | {"token_ids": token_ids, "features": features, "content_parts": parts}

    request, expected = (
        request_for(server),
        stock_qwen.call(GENERATE, **request_for(stock_qwen) | options),
    )
    for form in (request, with_features(request, kwargs_data=None)):
        assert_same(server.call(GENERATE, **form | options), expected)
    with pytest.raises(AssertionError):
        assert_same(server.call(GENERATE, **request), expected)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (on("red"), "rgba_background_color"),
        ({"media_io_kwargs": {"image": {"colour": 1}}}, "colour"),
        ({"media_io_kwargs": {"image": {"max_filesize_mb": 1}}}, "image.max_filesize_mb"),
        ({"media_io_kwargs": {"audio": {"max_filesize_mb": 1}}}, "set media.max_clip_size"),
        ({"mm_processor_kwargs": {"size": "big"}}, "image 1"),
    ],
)
def test_a_bad_option_is_a_400_and_spoils_no_other_request(server, fields, cause):
    messages = [user(picture(94, (96, 64)))]
    assert cause in refusal(server.post(messages, **fields))
    assert server.chat(messages, max_tokens=1)["choices"]


def test_a_message_that_the_template_leaves_out_is_moved_or_refused(server):
    shown = "m in messages if m.role == 'user' or (m.role == 'system' and m == messages[0])"
    template = {"chat_template": QWEN_TEMPLATE.replace("m in messages", shown)}
    turns = [user(picture(721, (64, 64))), {"role": "system", "content": "Be brief."}]
    late, early = (server.call("/tokenize", messages=m, **template) for m in (turns, turns[::-1]))
    assert late["tokens"] == early["tokens"]
    response = server.post([*turns, {"role": "function", "name": "f", "content": "7"}], **template)
    assert "leaves out a message with the role 'function'" in refusal(response)
