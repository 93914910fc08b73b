"""`raypool serve` against stock, in bfloat16, on vLLM's CUDA runner and the tower's CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.conftest import BUCKETS, pool_on, stock_on
from tests.simulated_gpu.machine import VLLMS_OWN_RACE
from tests.support.clips import assert_video_parity
from tests.support.prompts import GREEDY, assert_same, assert_same_check_fails, picture, user
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

SIZES = {10: (160, 64), 20: (128, 160), 30: (192, 160), 40: (256, 160), 96: (384, 256)}
"""By the rows that they give."""
KV_BLOCKS = 20
"""Of 16 tokens. Two prompts with the largest image fit, and their answers do not."""


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine()


@pytest.fixture(scope="module")
def stocks_machine(new_machine):
    return new_machine()


@pytest.fixture(scope="module")
def stock(stocks_machine, model):
    with stock_on(stocks_machine, model) as server:
        yield server


@pytest.fixture(scope="module")
def server(machine, model, stock):
    config = {"model": model, "engine": {"updatable": False}}
    flags = "--block-size=16", f"--num-gpu-blocks-override={KV_BLOCKS}"
    with pool_on(machine, config, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        # A bucket's first batch is compared with the eager tower, and answered by that.
        for rows in (10, 40, 96):
            server.chat([user(picture(0, SIZES[rows]))], max_tokens=1)
        yield server


@pytest.fixture
def replayed(server, machine, stock):
    """Asks about new images, and compares with stock. Returns the one graph that encoded them."""

    def replayed(*images):
        server.call("/v1/pool/reset_cache")
        before = server.stats()["encoders"][0]
        earlier = len(machine.events(before["pid"], "replayed"))
        messages = [user(*images, "What is this?")]

        assert_same(server.chat(messages, **GREEDY), stock.remembered(messages, **GREEDY))

        after = server.stats()["encoders"][0]
        assert after["graph_runs"] == before["graph_runs"] + 1
        assert after["eager_runs"] == before["eager_runs"]
        (graph,) = machine.events(before["pid"], "replayed")[earlier:]
        return graph

    return replayed


def test_it_takes_the_cuda_path(server, machine):
    stats, info = server.stats(), server.http.get("/server_info?config_format=json").json()
    (encoder,), (engine,), config = stats["encoders"], stats["engines"], info["vllm_config"]
    assert encoder["gpus"] == engine["gpus"] == ["0"]
    assert (encoder["graphs"], stats["router"]["rungs"]) == ("ready", BUCKETS)
    assert "bfloat16" in config["model_config"]["dtype"]
    assert config["scheduler_config"]["async_scheduling"] is True
    (core,) = (each for each in server.descendants() if "EngineCore" in each.cmdline()[0])
    assert machine.events(core.pid, "registered") == [engine["region_bytes"]]
    server.chat([user("Hi")], **GREEDY)
    assert machine.events(core.pid, "replayed")


def test_a_start_says_that_mps_would_help(server):
    assert "MPS is not running" in server.log


def test_a_start_warns_of_no_unknown_variable(server):
    assert "Unknown vLLM environment variable" not in server.log


def test_small_then_large_then_the_same_small_image(replayed):
    small, middle, large = (picture(1, SIZES[rows]) for rows in (10, 40, 96))
    first, *others, last = map(replayed, (small, large, middle, small))
    assert first == last and len({first, *others}) == len(BUCKETS)


def test_two_batches_of_one_total_that_are_split_differently(replayed):
    uneven = replayed(picture(2, SIZES[10]), picture(3, SIZES[30]))
    even = replayed(picture(4, SIZES[20]), picture(5, SIZES[20]))
    assert uneven == even


def test_another_image_of_the_same_size_fails_the_comparison(server, stock):
    one, other = ([user(picture(seed, SIZES[10]), "What is this?")] for seed in (1, 6))
    assert_same_check_fails(server.chat(other, **GREEDY), stock.remembered(one, **GREEDY))


def test_video(server, stock):
    assert_video_parity(server.chat, stock)


def ask_all(server, prompts, **params):
    with ThreadPoolExecutor(len(prompts)) as threads:
        return [*threads.map(lambda messages: server.chat(messages, **GREEDY | params), prompts)]


def test_a_burst_of_new_images(server, stock):
    prompts = [[user(picture(10 + n, size))] for n, size in enumerate([*SIZES.values()] * 2)]
    for answer, expected in zip(ask_all(server, prompts), ask_all(stock, prompts), strict=True):
        assert_same(answer, expected)


def test_preempted_requests_go_on_to_stocks_answers(server, stock):
    prompts = [[user(picture(20 + n, SIZES[96]), "What is in this picture?")] for n in range(3)]
    expected = ask_all(stock, prompts, max_tokens=32)
    before = server.stats()

    with ThreadPoolExecutor(1) as thread:
        server.call("/pause?mode=keep")  # so that they all begin together
        answers = thread.submit(ask_all, server, prompts, max_tokens=32)
        try:
            wait_until(lambda: server.stats()["engines"][0]["running"] == len(prompts), 60)
            encoded = before["images_encoded"] + len(prompts)
            wait_until(lambda: server.stats()["images_encoded"] == encoded, 60)
        finally:
            server.call("/resume")

    for answer, stocks in zip(answers.result(), expected, strict=True):
        assert_same(answer, stocks)
    assert server.stats()["engines"][0]["preemptions"] > before["engines"][0]["preemptions"]


def test_the_one_race_that_is_allowed_is_stocks_own(stock, stocks_machine):
    stock.wait()
    assert any(map(VLLMS_OWN_RACE.search, stocks_machine.all_findings()))
