"""What holds on every route that takes images, whatever its API."""

import base64
from io import BytesIO

import httpx
import numpy as np
import pytest
from PIL import Image

from tests.support.prompts import GREEDY, assert_same, encode, picture, user
from tests.support.routes import (
    BATCH,
    CHAT,
    EVERY_ROUTE,
    GENERATING,
    MESSAGES,
    RENDERING,
    RESPONSES,
    ask,
    body_for,
    gist,
    image,
    post,
)
from tests.support.servers import KEY
from tests.support.wire import GENERATE, as_chat, refusal, with_features

pytestmark = pytest.mark.slow

A, B = picture(71, (128, 96)), picture(72, (128, 96))
ASK = "What is this?"
STREAMING = [CHAT, "/invocations", RESPONSES, MESSAGES]


@pytest.mark.parametrize("route", EVERY_ROUTE)
def test_the_answer_is_stocks(server, stock_qwen, route):
    ours, swapped = (ask(server, route, first, "and", B, ASK) for first in (A, B))
    assert ours == ask(stock_qwen, route, A, "and", B, ASK)
    assert (ours != swapped) == (route in GENERATING)


def test_an_image_is_encoded_once_whichever_route_brings_it(server):
    file, before = picture(73, (96, 128)), server.stats()
    assert len({ask(server, route, file, ASK)[0] for route in EVERY_ROUTE}) == 1
    after = server.stats()
    assert [after[n] - before[n] for n in ("images_decoded", "images_encoded")] == [1, 1]


def test_a_batch_keeps_each_conversations_images_apart(server, stock_qwen):
    conversations = [[user(A, ASK)], [user("Hi")], [user(B, A, ASK)], [user(B, ASK)]]
    body = body_for(BATCH) | {"messages": conversations}
    ours, theirs = (
        [choice["message"]["content"] for choice in each.call(BATCH, **body)["choices"]]
        for each in (server, stock_qwen)
    )
    assert ours == theirs and len(set(ours)) == 4


def test_the_limits_of_a_request_hold_over_all_of_a_batch(server):
    body = body_for(BATCH) | {"messages": [[user(A, B, ASK)]] * 4}
    assert "8 images, but media.max_images is 6" in refusal(server.http.post(BATCH, json=body))


def test_an_invocation_that_is_turned_down_has_stocks_status(server, stock_qwen):
    ours, theirs = (
        each.http.post("/invocations", json={"requestType": "NEW_SESSION"})
        for each in (server, stock_qwen)
    )
    assert ours.status_code == theirs.status_code == 400, (ours.text, theirs.text)


def test_a_prompt_that_vllm_builds_without_its_renderer(server, stock_qwen):
    """As for gpt-oss, or here with the token ids that --enable-prompt-token-ids lets in."""
    body = body_for(CHAT, "Hi", kv_transfer_params={"prompt_token_ids": [5, 6, 7]})
    ours = gist(server.http.post(CHAT, json=body))
    assert ours == gist(stock_qwen.http.post(CHAT, json=body)) and ours[0] == 3


def test_an_agents_message_with_an_image_is_answered_as_in_stock(server, stock_qwen):
    def answer(each, file):
        body = body_for(RESPONSES, file, ASK)
        body["input"] = [{"type": "agent_message", "content": body["input"][0]["content"]}]
        return gist(each.http.post(RESPONSES, json=body))

    stock_qwen.wait()
    assert answer(server, A) == answer(stock_qwen, A) != answer(server, B)


def test_a_response_obeys_min_tokens(server):
    first = server.chat(**body_for(CHAT, A, ASK) | GREEDY)["choices"][0]["token_ids"][0]

    def length(**fields):
        response = post(server, RESPONSES, A, ASK, stop_token_ids=[first], **fields)
        return response.json()["usage"]["output_tokens"]

    assert length() == 1 and length(min_tokens=4) > 4


# The deliberate differences of docs/migrating.md.


@pytest.mark.parametrize("route", EVERY_ROUTE)
def test_a_typed_marker_is_text(server, stock_qwen, route):
    expected = ask(stock_qwen, route, "Is <\u200b|image_pad|> a token?", A)
    assert ask(server, route, "Is <|image_pad|> a token?", A) == expected


@pytest.mark.parametrize("route", EVERY_ROUTE)
def test_wrapped_base64_is_read(server, route):
    wrapped = image("data:image/png;base64," + base64.encodebytes(A).decode().rstrip("=\n"))
    assert ask(server, route, wrapped, ASK) == ask(server, route, A, ASK)


@pytest.mark.parametrize("route", GENERATING)
def test_a_16_bit_grey_image_is_scaled(server, stock_qwen, route):
    grey = Image.open(BytesIO(A)).convert("L")
    deep = Image.fromarray(np.array(grey, np.uint16) * 257)
    assert ask(server, route, encode(deep), ASK) == ask(stock_qwen, route, encode(grey), ASK)


@pytest.mark.parametrize("route", EVERY_ROUTE)
def test_the_pools_formats_and_limits_apply(server, folder, route):
    xbm = encode(Image.new("1", (64, 64)), "XBM")
    assert "image 2: not a known image format" in refusal(post(server, route, A, xbm))
    outside = image((folder / "pool.yaml").as_uri())
    assert "not under media.allowed_paths" in refusal(post(server, route, outside))
    assert "at most 4" in refusal(post(server, route, *[A] * 5))


@pytest.mark.parametrize("route", STREAMING)
def test_a_stream_that_fails_before_its_first_token_has_the_errors_status(server, route):
    # The first is found by the renderer. The second, only once the handler asks for an engine.
    assert "image 1: cannot be decoded" in refusal(post(server, route, A[:-40], stream=True))
    beyond = post(server, route, A, stream=True, headers={"X-data-parallel-rank": "2"})
    assert "out of range" in refusal(beyond)


@pytest.mark.parametrize("route", EVERY_ROUTE)
def test_a_key_is_needed_and_either_header_brings_it(server, route):
    def status(headers):
        return httpx.post(server.url + route, json=body_for(route, "Hi"), headers=headers)

    assert "API key" in refusal(status({"x-api-key": "wrong"}), 401)
    assert status({"x-api-key": KEY}).status_code == 200


@pytest.mark.parametrize("route", [CHAT, "/invocations", RESPONSES])
def test_a_request_id_field_wins_over_the_header(server, route):
    response = post(server, route, "Hi", request_id="own", headers={"X-Request-Id": "header"})
    assert response.json()["id"].endswith("own")
    assert response.headers["x-request-id"] == "header"


# The token forms of docs/api.md.


@pytest.mark.parametrize("route", RENDERING)
def test_what_a_route_renders_generates_as_tensors_and_as_a_key(server, stock_qwen, route):
    def generate(rendered):
        sampling = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}
        answer = server.call(GENERATE, **rendered | {"sampling_params": sampling})
        return as_chat(answer, rendered["token_ids"])

    a, b = (post(server, route, file, ASK).json() for file in (A, B))
    expected = stock_qwen.chat(**body_for(CHAT, A, ASK) | GREEDY)
    assert a["features"]["kwargs_data"]["image"][0]
    assert_same(generate(a), expected)
    assert_same(generate(with_features(a, kwargs_data=None)), expected)
    assert_same(generate(with_features(a, mm_hashes=b["features"]["mm_hashes"])), expected)
    bare = post(server, route, A, ASK, mm_payload="none").json()["features"]
    assert (bare["mm_hashes"], bare["kwargs_data"]) == (a["features"]["mm_hashes"], None)
