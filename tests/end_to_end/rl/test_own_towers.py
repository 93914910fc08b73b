"""Weight updates and deaths, while the engines encode with their own towers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from safetensors.torch import save_file

from tests.end_to_end.rl.conftest import (
    ask,
    assert_serves,
    counting,
    kill,
    post,
    reload,
    training_pool,
)
from tests.support.prompts import assert_same
from tests.support.servers import wait_until
from tests.support.trained import weights_of

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.fixture(scope="module")
def server(versions, stock, tmp_path_factory):
    for version in ("base", "tower"):  # before the pool takes its memory
        stock(version)
    folder = tmp_path_factory.mktemp("pool")
    with training_pool(versions["base"], folder, encode_on="engines") as server:
        yield server


@pytest.fixture(autouse=True)
def as_started(server, versions):
    reload(server, versions["base"])
    post(server, "/v1/pool/reset_cache")


def in_engines(server):
    return server.stats()["router"]["images_encoded_in_engines"]


@contextmanager
def claimed(server, expected):
    """Within the block, a request waits in engine 0 with a claim. It must then answer as stock."""
    with ThreadPoolExecutor(1) as thread:
        post(server, "/engines/0/pause?mode=keep&clear_cache=false")
        try:
            answer = thread.submit(ask, server, 0, 0)
            wait_until(lambda: server.stats()["engines"][0]["running"], 30)
            assert server.stats()["router"]["left_to_engines"] == 1
            yield
        finally:
            post(server, "/engines/0/resume")
    assert answer.result().status_code == 200, answer.result().text
    assert_same(answer.result().json(), expected)


def test_each_image_is_encoded_once_for_each_tower(server, stock, versions):
    before = in_engines(server)
    with counting(server, encoded=3, decoded=3):
        assert_serves(server, stock("base"))
    assert in_engines(server) == before + 3

    reload(server, versions["tower"])
    with counting(server, encoded=3):
        assert_serves(server, stock("tower"))
    assert in_engines(server) == before + 6


def test_a_tower_that_overflows_gives_errors_until_its_weights_are_mended(
    server, stock, versions, tmp_path
):
    weights = weights_of(versions["base"])
    huge = {name: 1e30 * weight for name, weight in weights.items() if "visual.merger" in name}
    broken = shutil.copytree(versions["base"], tmp_path / "broken")
    save_file(weights | huge, broken / "model.safetensors")
    reload(server, broken)
    before = in_engines(server)
    for stream in (True, False):  # the second is covered by the prefix cache
        response = ask(server, 0, 0, stream=stream)
        assert response.status_code == 500 and "not finite" in response.text
    assert in_engines(server) == before + 1 and server.stats()["cache"]["entries"] == 0

    reload(server, versions["base"])
    assert_serves(server, stock("base"))


def test_a_claim_from_before_an_update_gives_the_new_towers_answer_on_both_engines(
    server, stock, versions
):
    with claimed(server, stock("tower")[0]):
        reload(server, versions["tower"])
    assert_serves(server, stock("tower"))


@pytest.mark.parametrize("role", ["engines", "encoders", "preprocessors"])
def test_a_request_with_a_claim_outlives_a_death(server, stock, role):
    with claimed(server, stock("base")[0]):
        kill(server, role, 0)()
    assert_serves(server, stock("base"))


def test_a_request_with_a_claim_outlives_the_router_and_the_next_router_gets_embeddings(
    server, stock
):
    with claimed(server, stock("base")[0]):
        psutil.Process(pid := server.stats()["router"]["pid"]).kill()
        wait_until(lambda: (r := server.stats()["router"])["pid"] != pid and r["state"] == "ready")
    assert_serves(server, stock("base"))
    assert (before := in_engines(server)) > 0 and server.stats()["cache"]["entries"] == 3

    # Only the router knows what was evicted, so this shows that the front end asks the new one.
    post(server, "/v1/pool/reset_cache")
    assert_serves(server, stock("base"), engines=[0])
    assert in_engines(server) == before + 3


def test_what_an_engine_has_encoded_outlives_it(server, stock):
    before = in_engines(server)
    assert_serves(server, stock("base"), engines=[0])
    assert in_engines(server) == before + 3
    wait_until(lambda: server.stats()["cache"]["entries"] == 3, 30)
    kill(server, "engines", 0)()
    with counting(server, encoded=0):
        assert_serves(server, stock("base"))
