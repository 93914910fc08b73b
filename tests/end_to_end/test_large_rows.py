"""Screenshots of 67 MB of rows each, on the hollow model, in a store that holds sixteen."""

import asyncio

import pytest
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from raypool import Pool
from raypool.bench.client import user
from raypool.bench.pictures import jpeg_screenshot
from raypool.bench.qwen import hollow_config
from raypool.runtime.private import start_embedded
from tests.support.prompts import GREEDY, assert_same
from tests.support.servers import stock_vllm

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SCREENSHOT_BYTES, MAX_TOKENS = 2040 * 4 * 2048 * 4, 16384


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hollow_config(tmp_path_factory.mktemp("hollow")).model


@pytest.fixture(scope="module")
def stock(model, tmp_path_factory):
    flags = [f"--max-model-len={MAX_TOKENS}"]
    with stock_vllm(model, tmp_path_factory.mktemp("stock"), flags=flags) as server:
        yield server


@pytest.fixture(scope="module")
def pool(model, stock):
    args = {"dtype": "float32", "max_model_len": MAX_TOKENS}
    config = {
        "model": model,
        "encoder": {"graphs": "off"},
        "router": {"encode_on": "encoders"},
        "cache": {"max_size": int(3.5 * SCREENSHOT_BYTES)},
        "engine": {"region_size": 4 * SCREENSHOT_BYTES, "args": args},
    }
    start_embedded(include_dashboard=False, object_store_memory=16 * SCREENSHOT_BYTES)
    try:
        with Pool(config) as pool:
            yield pool
    finally:
        ray.shutdown()


def encoded_and_copied(pool, since=(0, 0)):
    stats = pool.stats()
    now = stats["images_encoded"], stats["engines"][0]["bytes_copied"] / SCREENSHOT_BYTES
    return [a - b for a, b in zip(now, since, strict=True)]


async def test_a_conversation_and_its_rollouts_encode_and_copy_each_screenshot_once(pool, stock):
    before, messages = encoded_and_copied(pool), []
    for turn in range(7):
        messages += [user(f"Step {turn}.", jpeg_screenshot(f"turn {turn}"))]
        await pool.chat_async(messages, max_tokens=1)
    messages += [user("That is all that there is to see. " * 8)]
    rollouts = await asyncio.gather(*(pool.chat_async(messages, **GREEDY) for _ in range(16)))
    assert encoded_and_copied(pool, before) == [7, 7]
    expected = stock.chat(messages, **GREEDY)
    for answer in rollouts:
        assert_same(answer, expected)


def test_a_request_larger_than_the_region_and_the_cache_equals_stock(pool, stock):
    before = encoded_and_copied(pool)
    messages = [user("Compare.", *(jpeg_screenshot(f"page {n}") for n in range(6)))]
    assert_same(pool.chat(messages, **GREEDY), stock.chat(messages, **GREEDY))
    assert encoded_and_copied(pool, before) == [6, 6]


async def test_twice_the_store_in_new_screenshots_at_once_spills_nothing(pool):
    before = encoded_and_copied(pool)
    requests = [[user(f"{n}: What is here?", jpeg_screenshot(f"new {n}"))] for n in range(32)]
    await asyncio.gather(*(pool.chat_async(messages, max_tokens=1) for messages in requests))
    assert encoded_and_copied(pool, before) == [32, 32]
    cluster = get_state_from_address(ray.get_runtime_context().gcs_address)
    store = get_memory_info_reply(cluster).store_stats
    assert store.spilled_bytes_total == store.object_store_bytes_fallback == 0
