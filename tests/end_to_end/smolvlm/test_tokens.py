"""Render and generate on a span with separators inside it."""

import pytest
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import (
    decode_mm_kwargs_item,
    encode_mm_kwargs_item,
)

from tests.end_to_end.smolvlm.conftest import TILES
from tests.support.prompts import GREEDY, assert_same
from tests.support.wire import GENERATE, RENDER, events, refusal, span_of, with_features, with_mask

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rendered(server):
    return server.call(RENDER, messages=TILES, **GREEDY)


@pytest.fixture(scope="module")
def mask(rendered):
    return rendered["features"]["mm_placeholders"]["image"][0]["is_embed"]


def test_the_mask_marks_the_rows_and_vllm_reads_the_tensors(rendered, mask):
    span = span_of(rendered)
    assert mask == [token == max(span, key=span.count) for token in span]
    assert sum(mask) == 3 * 64 < len(mask)
    item = decode_mm_kwargs_item(rendered["features"]["kwargs_data"]["image"][0])
    assert item["pixel_values"].data.shape == (3, 3, 512, 512)


def test_generate_gives_the_chat_routes_tokens_with_the_mask_or_without(server, rendered, stock):
    expected = server.chat(TILES, **GREEDY)
    assert_same(expected, stock(TILES))
    assert_same(server.call(GENERATE, **rendered), expected)
    assert_same(server.call(GENERATE, **with_mask(rendered, None)), expected)
    chunks = events(server.http.post(GENERATE, json=rendered | {"stream": True}))
    streamed = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert streamed == expected["choices"][0]["token_ids"]


def as_if_from_elsewhere(rendered):
    """The last pixel differs by one level of 256, so the pool does not know these tensors."""
    item = decode_mm_kwargs_item(rendered["features"]["kwargs_data"]["image"][0])
    item["pixel_values"].data.view(-1)[-1] ^= 1
    return with_features(rendered, kwargs_data={"image": [encode_mm_kwargs_item(item)]})


def test_the_mask_is_rebuilt_for_tensors_that_the_pool_did_not_render(server, rendered, stock):
    before = server.stats()
    answer = server.call(GENERATE, **with_mask(as_if_from_elsewhere(rendered), None))
    assert_same(answer, stock(TILES))
    after = server.stats()
    assert [after[n] - before[n] for n in ("images_decoded", "images_encoded")] == [0, 1]


def test_a_mask_that_disagrees_with_the_rows_is_a_400_and_the_engine_lives(server, rendered, mask):
    first = mask.index(True)
    wrong = {
        "it has 192 embedding tokens, but its span has places for 191": [
            *mask[:first],
            False,
            *mask[first + 1 :],
        ],
        f"it has 192 embedding tokens, but its span has places for {len(mask)}": [True] * len(mask),
        "its is_embed mask does not mark the image tokens": [*mask[1:], False],
    }
    for cause, bad in wrong.items():
        assert cause in refusal(server.http.post(GENERATE, json=with_mask(rendered, bad)))

    # Here the span agrees with its mask, and only the tower can tell that both are wrong.
    (place,) = rendered["features"]["mm_placeholders"]["image"]
    short = {"offset": place["offset"], "length": first + 64}
    request = with_features(rendered, mm_placeholders={"image": [short]})
    assert "but none came with them" in refusal(server.http.post(GENERATE, json=request))
    ids, start = rendered["token_ids"], place["offset"]
    request |= {"token_ids": ids[: start + short["length"]] + ids[start + place["length"] :]}
    cause = refusal(server.http.post(GENERATE, json=request))
    assert "expected shape [64, 576], got [192, 576]" in cause

    assert server.call(GENERATE, **rendered)["choices"] and server.stats()["healthy"]
