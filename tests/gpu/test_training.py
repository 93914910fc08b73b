"""Sleep and a tower update, with CUDA graphs."""

import pytest

from tests.end_to_end.rl.conftest import post, reload
from tests.gpu.conftest import pool_on, stock_on
from tests.simulated_gpu.machine import CONTEXT_MIB
from tests.support.prompts import GREEDY, assert_same, assert_same_check_fails, picture, user
from tests.support.trained import write_versions

pytestmark = [pytest.mark.slow, pytest.mark.extended]

QUESTIONS = [[user(picture(seed, (192, 160)), "What is this?")] for seed in range(3)]


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """The model with another tower."""
    return write_versions(model, tmp_path_factory.mktemp("versions"))["tower"]


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine()


@pytest.fixture(scope="module")
def stock(new_machine, trained):
    with stock_on(new_machine(), trained) as server:
        yield server


@pytest.fixture(scope="module")
def server(machine, model, stock):
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with pool_on(machine, {"model": model}, "--enable-sleep-mode", env=env) as server:
        yield server


def assert_graphs_give_stocks_answers(server, stock):
    post(server, "/v1/pool/reset_cache")
    before = server.stats()["encoders"][0]["graph_runs"]
    for question in QUESTIONS:
        assert_same(server.chat(question, **GREEDY), stock.remembered(question, **GREEDY))
    encoder = server.stats()["encoders"][0]
    # Eager may answer the first, to check its bucket's graph.
    assert encoder["graphs"] == "ready" and encoder["graph_runs"] >= before + len(QUESTIONS) - 1


def test_the_graphs_read_an_updated_tower(server, stock, model, trained):
    reload(server, model)
    for question in QUESTIONS:
        expected = stock.remembered(question, **GREEDY)
        assert_same_check_fails(server.chat(question, **GREEDY), expected)

    reload(server, trained)

    assert_graphs_give_stocks_answers(server, stock)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_gpu_and_the_graphs_return(server, stock, machine, trained, level):
    def used_mib():
        stats = server.stats()
        return [
            machine.used_mib(stats[role][0]["pid"]) - CONTEXT_MIB
            for role in ("engines", "encoders")
        ]

    reload(server, trained)
    awake = used_mib()

    post(server, f"/sleep?level={level}")
    asleep = used_mib()
    post(server, "/wake_up")
    if level == 2:  # which drops the weights
        reload(server, trained)

    assert all(now < 0.1 * then for now, then in zip(asleep, awake, strict=True)), (awake, asleep)
    assert_graphs_give_stocks_answers(server, stock)
