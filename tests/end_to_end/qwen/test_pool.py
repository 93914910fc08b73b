"""Chat through `Pool`, against stock vLLM."""

import asyncio
from contextlib import nullcontext
from functools import reduce
from operator import getitem

import pytest

from raypool.errors import BadRequestError, DeadlineError
from tests.end_to_end.qwen.conftest import CHUNK
from tests.support.oracle import assert_equals_transformers
from tests.support.prompts import (
    GREEDY,
    assert_same,
    assert_same_check_fails,
    conversations,
    outcome,
    picture,
    user,
)
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

WIDE, TALL = (416, 160), (128, 352)
CASES = conversations(picture(1, WIDE), picture(2, TALL))
SWAPPED = conversations(picture(3, WIDE), picture(2, TALL))


def total(pool, role, counter):
    return sum(actor[counter] for actor in pool.stats()[role])


def test_the_reference_kernels_equal_transformers(qwen, stock_qwen):
    assert_equals_transformers(qwen, stock_qwen, CASES["two images"])


@pytest.mark.parametrize("case", CASES)
def test_answers_equal_stock(pool, stock_qwen, case):
    assert_same(pool.chat(CASES[case], **GREEDY), stock_qwen.remembered(CASES[case], **GREEDY))


@pytest.mark.parametrize("case", [case for case in CASES if case != "no image"])
def test_a_swapped_image_fails_the_same_check(pool, stock_qwen, case):
    expected = stock_qwen.remembered(CASES[case], **GREEDY)
    assert_same_check_fails(pool.chat(SWAPPED[case], **GREEDY), expected)


async def test_chunked_and_preempted_requests_equal_stock(pool, stock_qwen):
    params = GREEDY | {"max_tokens": 120}
    sizes = [WIDE, TALL, (288, 224), (352, 192)] * 2
    prompts = [[user(picture(10 + n, size), "Describe it.")] for n, size in enumerate(sizes)]
    before = total(pool, "engines", "preemptions")

    answers = await asyncio.gather(*(pool.chat_async(prompt, **params) for prompt in prompts))

    assert total(pool, "engines", "preemptions") > before
    expected = await asyncio.gather(
        *(asyncio.to_thread(stock_qwen.chat, prompt, **params) for prompt in prompts)
    )
    for answer, stock in zip(answers, expected, strict=True):
        assert len(outcome(answer)[0]) > CHUNK
        assert_same(answer, stock)
    assert_same_check_fails(answers[4], expected[0])


async def assert_a_mixed_batch_equals_stock(pool, stock_qwen, seed):
    sizes = [(64 + 32 * (n % 4), 160 - 32 * (n % 3)) for n in range(24)]
    prompts = [[user(picture(seed + n, size), "Describe it.")] for n, size in enumerate(sizes)]
    before = pool.stats()["router"]["batches"]

    answers = await asyncio.gather(*(pool.chat_async(prompt, **GREEDY) for prompt in prompts))

    assert pool.stats()["router"]["batches"] - before < len(prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, stock_qwen.chat(prompt, **GREEDY))
    assert_same_check_fails(answers[12], answers[0])


async def test_a_batch_that_mixes_requests_equals_stock(pool, stock_qwen):
    await assert_a_mixed_batch_equals_stock(pool, stock_qwen, seed=100)


@pytest.mark.extended  # tests/encoders/vllm/test_backend.py compares that tower with the eager one
async def test_both_encoders_equal_stock_on_the_compiled_tower(pool, stock_qwen, compiled):
    before = pool.stats()["encoders"]
    await assert_a_mixed_batch_equals_stock(pool, stock_qwen, seed=1000)
    for then, now in zip(before, pool.stats()["encoders"], strict=True):
        assert now["graph_runs"] > then["graph_runs"]
        assert now["eager_runs"] == then["eager_runs"]


def test_a_template_without_a_marker_for_the_image_is_a_400(pool):
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    with pytest.raises(ValueError, match="the chat template has no marker"):
        pool.chat(CASES["an image in a tool message"], chat_template=template)


async def test_16_requests_for_a_new_image_cause_one_encode_and_a_repeat_none(pool):
    def ask(n):
        return pool.chat_async([user(picture(20), f"Question {n}?")], max_tokens=2)

    def grown(before, after, *path):
        return reduce(getitem, path, after) - reduce(getitem, path, before)

    before = await pool.stats_async()
    answers = await asyncio.gather(*map(ask, range(16)))
    after = await pool.stats_async()
    assert [answer.trace.sources for answer in answers].count(["miss"]) == 1
    assert grown(before, after, "images_decoded") == grown(before, after, "images_encoded") == 1
    assert grown(before, after, "cache", "hits") + grown(before, after, "cache", "joined") == 15
    assert all(grown(before, after, "engines", n, "requests") > 0 for n in (0, 1))

    assert (await ask(16)).trace.sources == ["hit"]
    last = await pool.stats_async()
    assert grown(after, last, "images_decoded") == grown(after, last, "images_encoded") == 0


@pytest.mark.parametrize("marker", ["<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"])
def test_a_typed_marker_is_text(pool, stock_qwen, marker):
    image = picture(1, WIDE)
    as_text = marker.replace("<", "<\u200b")
    answer = pool.chat([user(f"Is {marker} a token?", image)], **GREEDY)
    assert_same(answer, stock_qwen.chat([user(f"Is {as_text} a token?", image)], **GREEDY))


def test_a_conversation_returns_to_the_engine_that_holds_its_prefix(pool):
    def ask(messages):
        before = [engine["requests"] for engine in pool.stats()["engines"]]
        usage = pool.chat(messages, max_tokens=1).usage
        after = [engine["requests"] for engine in pool.stats()["engines"]]
        return after[1] - before[1], usage.prompt_tokens_details.cached_tokens

    opening = [user(picture(80, WIDE), "Describe it.")]
    home, _ = ask(opening)
    for turn in range(3):
        engine, cached = ask([*opening, {"role": "assistant", "content": "No."}, user(f"{turn}?")])
        assert engine == home and cached >= 64


@pytest.mark.parametrize("is_in_engine", [False, True])
def test_a_request_that_outlasts_its_deadline_is_a_504_and_frees_its_engine(
    pool, monkeypatch, is_in_engine
):
    client = pool._frontend.pool
    if is_in_engine:  # where only its stream's limit applies, as after its first token
        monkeypatch.setattr(client, "limited", lambda *_: nullcontext())
    monkeypatch.setattr(
        client, "config", client.config.model_copy(update={"request_timeout_s": 0.001})
    )
    with pytest.raises(DeadlineError, match="request_timeout_s") as error:
        pool.chat([user("Hi")], max_tokens=200, ignore_eos=True)
    assert error.value.status == 504
    wait_until(lambda: total(pool, "engines", "running") == 0, 30)


def test_the_prefix_cache_tells_images_apart(pool):
    files = (picture(seed, WIDE) for seed in (81, 82, 81))
    first, other, again = (pool.chat([user(file, "Describe it.")], **GREEDY) for file in files)
    assert again.usage.prompt_tokens_details.cached_tokens >= 64
    assert_same(again, first)
    assert_same_check_fails(other, first)


def test_extra_body_is_honoured_and_an_unknown_parameter_is_named(pool):
    answer = pool.chat([user("Hi")], extra_body={"max_tokens": 2, "ignore_eos": True})
    assert answer.usage.completion_tokens == 2
    for params in ({"max_new_tokens": 2}, {"extra_body": {"max_new_tokens": 2}}):
        with pytest.raises(BadRequestError, match="max_new_tokens is not a field"):
            pool.chat([user("Hi")], **params)
