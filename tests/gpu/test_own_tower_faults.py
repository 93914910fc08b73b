"""Preemption, aborts, updates and deaths, while an engine on a GPU encodes with its own tower."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import psutil
import pytest

from tests.end_to_end.rl.conftest import kill, reload
from tests.gpu.conftest import pool_on, stock_on
from tests.support.prompts import GREEDY, assert_same, picture, user
from tests.support.servers import wait_until
from tests.support.trained import write_versions

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SEEDS = count()
KV_BLOCKS = 20
"""Of 16 tokens. Two prompts with a large image fit, and their answers do not."""


@pytest.fixture(scope="module")
def stock(new_machine, model):
    with stock_on(new_machine(), model) as server:
        yield server


@pytest.fixture(scope="module")
def server(new_machine, model, stock):
    flags = "--block-size=16", f"--num-gpu-blocks-override={KV_BLOCKS}", "--skip-mm-profiling"
    options = {"env": {"VLLM_SERVER_DEV_MODE": "1"}, "encode_on": "engines"}
    with pool_on(new_machine(), {"model": model}, *flags, **options) as server:
        yield server


def new_prompt(size=(192, 160)):
    return [user(picture(next(SEEDS), size), "What is in this picture?")]


@contextmanager
def claimed(server, *prompts, **fields):
    """Within the block, these requests wait in the engine with a claim each. Yields the answers."""
    with ThreadPoolExecutor(len(prompts)) as threads:
        server.call("/pause?mode=keep&clear_cache=false")
        try:
            answers = [threads.submit(server.chat, each, **GREEDY | fields) for each in prompts]
            wait_until(lambda: server.stats()["engines"][0]["running"] == len(prompts), 60)
            assert server.stats()["router"]["left_to_engines"] == len(prompts)
            yield answers
        finally:
            server.call("/resume")
    wait_until(lambda: server.stats()["router"]["left_to_engines"] == 0, 60)


def assert_engine_encodes(server, stock):
    before, prompt = server.stats(), new_prompt()
    assert_same(server.chat(prompt, **GREEDY), stock.chat(prompt, **GREEDY))
    assert server.stats()["engines"][0]["images_encoded"] > before["engines"][0]["images_encoded"]
    wait_until(lambda: server.stats()["router"]["left_to_engines"] == 0, 60)
    assert server.stats()["cache"]["entries"] > before["cache"]["entries"]


def test_preempted_requests_go_on_to_stocks_answers_and_nothing_is_encoded_again(server, stock):
    prompts, before = [new_prompt((384, 256)) for _ in range(3)], server.stats()
    with claimed(server, *prompts, max_tokens=32) as answers:
        pass
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer.result(), stock.chat(prompt, **GREEDY | {"max_tokens": 32}))
    after = server.stats()
    assert after["engines"][0]["preemptions"] > before["engines"][0]["preemptions"]
    assert after["images_encoded"] == before["images_encoded"] + 3


def test_an_aborted_request_is_not_encoded(server, stock):
    before = server.stats()["images_encoded"]
    with claimed(server, new_prompt()) as (answer,):
        server.call("/abort_requests")
        assert answer.result()["choices"][0]["finish_reason"] == "abort"
    assert server.stats()["images_encoded"] == before
    assert_engine_encodes(server, stock)


def test_a_claim_from_before_an_update_gives_the_new_towers_answer(server, stock, model, tmp_path):
    reload(server, write_versions(model, tmp_path)["tower"])
    with claimed(server, prompt := new_prompt()) as (answer,):
        reload(server, model)
    assert_same(answer.result(), stock.chat(prompt, **GREEDY))
    assert_engine_encodes(server, stock)


@pytest.mark.parametrize("role", ["engines", "encoders", "preprocessors"])
def test_a_request_with_a_claim_outlives_a_death(server, stock, role):
    with claimed(server, prompt := new_prompt()) as (answer,):
        kill(server, role, 0)()
    assert_same(answer.result(), stock.chat(prompt, **GREEDY))
    assert_engine_encodes(server, stock)


def test_a_request_with_a_claim_outlives_the_router(server, stock):
    with claimed(server, prompt := new_prompt()) as (answer,):
        psutil.Process(pid := server.stats()["router"]["pid"]).kill()
        wait_until(lambda: (r := server.stats()["router"])["pid"] != pid and r["state"] == "ready")
    assert_same(answer.result(), stock.chat(prompt, **GREEDY))
    assert_engine_encodes(server, stock)
