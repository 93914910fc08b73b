"""A tiny Qwen3-VL: M-RoPE and deepstack, with small chunks, a small KV cache and no row cache."""

import asyncio

import pytest

from raypool import Pool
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
CHUNK = 48


@pytest.fixture(scope="module")
def pool(qwen, stock_qwen):
    args = {
        "max_model_len": 256,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 8,
        "block_size": 32,
        "num_gpu_blocks_override": 12,
        "enable_prefix_caching": False,
    }
    with Pool({"model": qwen, "cache": {"max_size": 0}, "engine": {"args": args}}) as pool:
        wait_until(lambda: pool.stats()["encoders"][0]["graphs"] != "compiling")
        yield pool


@pytest.mark.parametrize("case", CASES)
def test_answers_equal_stock(pool, stock_qwen, case):
    assert_same(pool.chat(CASES[case], **GREEDY), stock_qwen.remembered(CASES[case], **GREEDY))


@pytest.mark.parametrize("case", [case for case in CASES if case != "no image"])
def test_a_swapped_image_fails_the_same_check(pool, stock_qwen, case):
    expected = stock_qwen.remembered(CASES[case], **GREEDY)
    assert_same_check_fails(pool.chat(SWAPPED[case], **GREEDY), expected)


async def test_chunked_and_preempted_requests_equal_stock(pool, stock_qwen):
    params = GREEDY | {"max_tokens": 120}
    sizes = [WIDE, TALL, (288, 224), (352, 192)]
    prompts = [[user(picture(10 + n, size), "Describe it.")] for n, size in enumerate(sizes)]
    before = pool.stats()["engines"][0]["preemptions"]

    answers = await asyncio.gather(*(pool.chat_async(prompt, **params) for prompt in prompts))

    assert pool.stats()["engines"][0]["preemptions"] > before
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(outcome(answer)[0]) > CHUNK
        assert_same(answer, stock_qwen.chat(prompt, **params))


def test_the_compiled_tower_serves_and_a_cache_of_size_0_holds_nothing(pool):
    for _ in range(2):
        assert pool.chat(CASES["one image"], **GREEDY).trace.sources == ["miss"]
    stats = pool.stats()
    assert stats["encoders"][0]["graph_runs"] > 0
    assert stats["encoders"][0]["eager_runs"] == 0
    assert stats["cache"]["entries"] == stats["cache"]["bytes"] == 0


@pytest.mark.parametrize("marker", ["<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"])
def test_a_typed_marker_is_text(pool, stock_qwen, marker):
    image = picture(1, WIDE)
    as_text = marker.replace("<", "<\u200b")
    answer = pool.chat([user(f"Is {marker} a token?", image)], **GREEDY)
    assert_same(answer, stock_qwen.chat([user(f"Is {as_text} a token?", image)], **GREEDY))


def test_a_shape_that_the_model_refuses_is_a_400_with_its_limit(pool):
    with pytest.raises(ValueError, match=r"image 1: .*aspect ratio") as error:
        pool.chat([user(picture(1, (1093, 5)), "What is this?")])
    assert error.value.status == 400
