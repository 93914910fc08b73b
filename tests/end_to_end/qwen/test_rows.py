"""Rows on demand, on a real engine: what is asked for, what is copied, and the answers."""

import pytest

from raypool.supervisor import cluster
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_samples_equal,
    data_uri,
    outcome,
    picture,
    user,
)

pytestmark = pytest.mark.slow

BLOCK, IMAGE_BYTES = 32, 6 * 3 * 128 * 4
TEXT = " word" * 40


def image(seed):
    return picture(seed, (96, 64))


def ask(server, messages, **params):
    """Always of the same engine. Returns the answer, and what it cost."""
    before, body = server.stats(), {"messages": messages, **GREEDY, **params}
    headers = {"X-data-parallel-rank": "0"}
    answer = server.http.post("/v1/chat/completions", json=body, headers=headers).json()
    costs = [
        (s["images_decoded"], s["images_encoded"], s["engines"][0]["bytes_copied"] / IMAGE_BYTES)
        for s in (before, server.stats())
    ]
    return answer, [now - then for then, now in zip(*costs, strict=True)]


async def evict_from_the_pool_alone():
    """Unlike a reset, an eviction leaves the router's idea of the engines' caches as it is."""
    router = (await cluster.find("default").snapshot.remote()).roster.router
    await router.__ray_call__.remote(lambda actor: actor._router.store.clear())


async def test_a_covered_image_costs_nothing_though_the_pool_has_evicted_it(server, stock_qwen):
    history = [user(image(400), image(401), TEXT)]
    assert ask(server, history)[1] == [2, 2, 2]
    await evict_from_the_pool_alone()
    server.http.post("/reset_encoder_cache")

    hits, follow_up = server.stats()["cache"]["hits"], [*history, user("And?")]
    answer, cost = ask(server, follow_up)
    assert cost == [0, 0, 0] and server.stats()["cache"]["hits"] == hits + 2
    assert_same(answer, stock_qwen.chat(follow_up, **GREEDY))

    moved = [user("Now", image(401), TEXT)]  # which no prefix covers, so its file is read again
    answer, cost = ask(server, moved)
    assert cost == [1, 1, 1]
    assert_same(answer, stock_qwen.chat(moved, **GREEDY))


async def test_rendering_an_evicted_image_again_makes_its_key_good(server):
    messages = [user(image(405))]
    ask(server, messages)
    await evict_from_the_pool_alone()
    body = server.call(
        "/v1/chat/completions/render", messages=messages, mm_payload="none", **GREEDY
    )
    assert server.http.post("/inference/v1/generate", json=body).status_code == 200


def test_an_image_that_ends_in_the_last_block_is_copied_again_whole(server, stock_qwen):
    messages = [user(" word" * 25, image(402))]
    prompt = outcome(expected := stock_qwen.chat(messages, **GREEDY))[0]
    rows = [n for n in range(1, len(prompt) - 1) if prompt[n] in (prompt[n - 1], prompt[n + 1])]
    assert rows[-6] < BLOCK <= rows[-1] < len(prompt) < 2 * BLOCK
    ask(server, messages)
    server.http.post("/reset_encoder_cache")
    answer, cost = ask(server, messages)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == BLOCK
    assert cost == [0, 0, 1]
    assert_same(answer, expected)


def test_the_samples_of_a_request_share_one_copy(server, stock_qwen):
    messages = [user(image(403), "and", image(404))]
    answer, cost = ask(server, messages, n=4, temperature=1, top_k=1)
    assert cost == [2, 2, 2]
    assert_samples_equal(answer, stock_qwen.chat(messages, **GREEDY), 4)


def test_a_response_tells_what_its_images_took(server):
    def told(*messages, **params):
        body, headers = {"messages": messages, "max_tokens": 1}, {"X-data-parallel-rank": "0"}
        response = server.http.post("/v1/chat/completions", json=body | params, headers=headers)
        return response.headers["x-raypool-images"]

    server.call("/v1/encode", images=[data_uri(image(491))])
    first = user(image(490), TEXT)
    assert told(first) == "covered=0, cached=0, encoded=1"
    assert (
        told(first, user(image(491), image(492)), stream=True) == "covered=1, cached=1, encoded=1"
    )
