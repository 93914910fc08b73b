"""A request that crashes its engine costs the pool that engine alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.end_to_end.rl.conftest import ask, post, rpc, training_pool
from tests.support.prompts import assert_same
from tests.support.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.fixture(scope="module")
def server(qwen, tmp_path_factory):
    folder, recovery = tmp_path_factory.mktemp("crashes"), {"stuck_after_s": 20}
    with training_pool(qwen, folder, "--max-num-seqs=1", recovery=recovery, replicas=1) as server:
        server.wait()
        yield server


@pytest.fixture(autouse=True)
def fragile(server):
    wait_until_whole(server)
    rpc(server, "become_fragile")


def wait_until_whole(server, restarts=0):
    """Returns how often the engines have restarted."""

    def whole():
        engines = server.stats()["engines"]
        is_ready = all(engine["state"] == "ready" for engine in engines)
        return is_ready and sum(engine["restarts"] for engine in engines) >= restarts and engines

    return sum(engine["restarts"] for engine in wait_until(whole, 200))


@pytest.mark.parametrize("how", ["raise", "exit", "hang"])
def test_a_lone_request_costs_one_engine_however_often_it_is_sent(server, how):
    before, expected = wait_until_whole(server), ask(server).json()
    deadly = {"vllm_xargs": {"crash": how}}

    first = ask(server, **deadly)

    assert first.status_code == 500 and "this was its only request" in first.text
    for _ in range(2):  # as OpenAI's client does
        again = ask(server, **deadly)
        assert again.status_code == 500 and "has crashed on this request" in again.text
    assert_same(ask(server).json(), expected)
    assert wait_until_whole(server, before + 1) == before + 1


def test_the_requests_beside_it_get_their_answers_and_it_reaches_no_other_engine(server):
    before, expected = wait_until_whole(server), ask(server).json()
    deadly = {"question": -1, "vllm_xargs": {"crash": "raise"}}
    post(server, "/pause?mode=keep")
    with ThreadPoolExecutor() as threads:
        try:
            sent = []
            for fields in (deadly, {}, {}):
                sent.append(threads.submit(ask, server, engine=0, **fields))
                wait_until(lambda: server.stats()["engines"][0]["running"] == len(sent), 30)
        finally:
            server.http.post("/resume")
        failed = sent.pop(0).result()
        assert failed.status_code == 503 and "it may be the cause" in failed.text
        elsewhere = ask(server, engine=1, **deadly)
        assert elsewhere.status_code == 503 and "runs on no other engine" in elsewhere.text

    for each in sent:
        assert_same(each.result().json(), expected)
    assert wait_until_whole(server, before + 1) == before + 1


def test_a_request_of_many_prompts_costs_one_engine(server):
    before = wait_until_whole(server)
    body = {"prompt": [*"abcdef"], "max_tokens": 1, "vllm_xargs": {"crash": "raise"}}

    assert server.http.post("/v1/completions", json=body).status_code in (500, 503)

    assert wait_until_whole(server, before + 1) == before + 1


def restarted_since(server, before):
    now = [engine["restarts"] for engine in server.stats()["engines"]]
    return [index for index, count in enumerate(now) if count > before[index]]


def test_a_request_that_kills_its_engines_actor_runs_on_no_other_engine(server):
    before = [engine["restarts"] for engine in server.stats()["engines"]]

    response = ask(server, vllm_xargs={"crash": "actor"})

    assert response.status_code == 200, response.text  # from the replacement, which is not fragile
    assert len(restarted_since(server, before)) == 1


def test_a_client_that_gives_up_on_a_hang_and_sends_it_again_costs_one_engine(server):
    before = [engine["restarts"] for engine in server.stats()["engines"]]
    # Too short a prompt to prefer the engine that has seen it.
    deadly = {"prompt": "Hi", "max_tokens": 1, "vllm_xargs": {"crash": "hang"}}

    for _ in range(3):
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=deadly, timeout=2)
    wait_until(lambda: restarted_since(server, before), 60)
    answered = server.http.post("/v1/completions", json=deadly)

    assert answered.status_code == 200, answered.text  # from the replacement
    wait_until_whole(server)
    assert len(restarted_since(server, before)) == 1


def test_a_request_that_timed_out_on_a_sound_engine_may_move_to_another(server):
    def status(engine=""):
        body = {"prompt": "Hi", "max_tokens": 1}
        with suppress(httpx.ReadTimeout):
            return server.http.post(f"{engine}/v1/completions", json=body, timeout=3).status_code

    post(server, "/engines/0/pause?mode=keep")
    try:
        assert status("/engines/0") is None
        assert wait_until(status, 60) == 200
    finally:
        server.http.post("/resume")
