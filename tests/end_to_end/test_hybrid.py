"""Qwen3.5, whose layers keep a state that the prefix cache stores only at block boundaries."""

import pytest

from raypool import Config, Pool
from raypool.encoders.registry import resolve
from raypool.errors import ConfigError
from tests.support.checkpoints import build
from tests.support.clips import assert_video_parity
from tests.support.prompts import (
    GREEDY,
    assert_parity,
    assert_same,
    assert_samples_equal,
    picture,
    user,
)
from tests.support.servers import stock_vllm

pytestmark = pytest.mark.slow

BLOCK, ROW_BYTES = 32, 128 * 4
LARGE = [picture(seed, (416, 384)) for seed in range(3)]  # 156 rows each


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build("qwen3_5", tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def servers(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    args = {"max_model_len": 768, "max_num_batched_tokens": 288, "max_num_seqs": 4}
    args |= {"block_size": BLOCK, "num_gpu_blocks_override": 40, "enable_prefix_caching": True}
    args |= {"enable_prompt_tokens_details": True, "trust_request_mm_kwargs": True}
    config = {
        "model": model,
        "encoder": {"graphs": "off"},
        "router": {"encode_on": "encoders"},
        "engine": {"args": args, "region_size": 288 * ROW_BYTES},
    }
    flags = ["--no-enable-prefix-caching"]  # so that each of its answers comes from one whole step
    with stock_vllm(model, folder, flags=flags) as stock, Pool(config) as pool:
        yield pool, stock


def test_prefix_caching_without_chunked_prefill_is_refused(model):
    def check(**args):
        resolve(Config(model=model, engine={"args": args}))  # as a start and --dry-run both do

    check(enable_chunked_prefill=False, enable_prefix_caching=False)
    with pytest.raises(ConfigError, match="only with chunked prefill"):
        check(enable_chunked_prefill=False, enable_prefix_caching=True)
    with pytest.raises(ConfigError, match="only with chunked prefill"):
        check(enable_chunked_prefill=False)


def test_images_and_video_equal_stock(servers):
    pool, stock = servers
    assert_parity(pool.chat, stock)
    assert_video_parity(pool.chat, stock)


def test_states_are_cached_rightly_where_a_chunk_ended_off_a_block_boundary(servers):
    """The staging region holds one of these images at a time, so each ends a chunk."""

    def cached_tokens(*parts):
        answer = pool.chat(messages := [user("Look at", *parts)], **GREEDY)
        assert_same(answer, stock.chat(messages, **GREEDY))
        return answer.usage.prompt_tokens_details.cached_tokens

    pool, stock = servers
    assert cached_tokens(*LARGE, "and compare them. " * 10) == 0
    assert cached_tokens(*LARGE, "and compare them. " * 10, "Briefly.") > 3 * 156
    for shared in (1, 2, 1, 2):  # the first two tell vLLM where prompts part
        cached = cached_tokens(*LARGE[:shared], picture(9, (96, 64)), "?")
    assert 156 < cached < 3 * 156


def test_a_preempted_request_rebuilds_its_states(servers):
    pool, stock = servers
    messages, params = [user(picture(7, (384, 352)), "?")], GREEDY | {"max_tokens": 256}
    before = pool.stats()["engines"][0]["preemptions"]
    answer = pool.chat(messages, **params | {"n": 4, "temperature": 1, "top_k": 1})
    assert pool.stats()["engines"][0]["preemptions"] > before
    assert_samples_equal(answer, stock.chat(messages, **params), 4)
