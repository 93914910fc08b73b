"""More adapters than an engine holds, whose folders a trainer overwrites and deletes."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import gettempdir

import pytest

from tests.end_to_end.rl.conftest import QUESTIONS, ask, kill, post, reload, rpc, training_pool
from tests.support.prompts import assert_same, assert_same_check_fails
from tests.support.servers import wait_until
from tests.support.trained import write_adapter, write_part

pytestmark = [pytest.mark.slow, pytest.mark.extended]
SEEDS = range(4)


@pytest.fixture(scope="module")
def server(qwen, tmp_path_factory):
    """Each engine has room for one adapter."""
    folder = tmp_path_factory.mktemp("adapters")
    with training_pool(qwen, folder, "--enable-lora", replicas=1) as server:
        server.wait()
        yield server


@pytest.fixture(scope="module")
def quiet(server, tmp_path_factory):
    """The answers of each adapter while the pool has nothing else to do, and the base's."""
    answers = {"base": [ask(server, question).json() for question in range(len(QUESTIONS))]}
    for seed in SEEDS:
        load(server, f"quiet {seed}", write_adapter(tmp_path_factory.mktemp("quiet"), seed))
        answers[seed] = [
            ask(server, q, model=f"quiet {seed}").json() for q in range(len(QUESTIONS))
        ]
    for seed in SEEDS:
        assert_same_check_fails(answers[seed][0], answers[seed - 1 if seed else "base"][0])
    return answers


@pytest.fixture(autouse=True)
def without_adapters(server, quiet):
    for name in server.stats()["adapters"]:
        post(server, "/v1/unload_lora_adapter", lora_name=name)


def load(server, name, path):
    post(server, "/v1/load_lora_adapter", lora_name=name, lora_path=str(path), load_inplace=True)


def answer(server, *args, **fields):
    response = ask(server, *args, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def restarts(server):
    return sum(engine["restarts"] for engine in server.stats()["engines"])


def copies_of(folder):
    """The pool's copies of this adapter: the engines' and the supervisor's."""
    name = "adapter_model.safetensors"
    content, found = Path(folder, name).read_bytes(), []
    for file in Path(gettempdir()).glob(f"raypool-scratch-*/*/{name}"):
        with suppress(FileNotFoundError):
            found += [file] if file.read_bytes() == content else []
    return found


def test_a_request_that_waited_through_a_reload_does_not_bring_the_old_adapter_back(
    server, quiet, tmp_path
):
    load(server, "x", write_adapter(tmp_path / "x", 0))
    load(server, "blue", write_adapter(tmp_path / "blue", 2))
    post(server, "/pause?mode=keep")
    with ThreadPoolExecutor() as threads:
        try:
            waiting = []
            for name in ("blue", "x"):
                waiting.append(threads.submit(answer, server, 0, 0, model=name))
                wait_until(lambda: server.stats()["engines"][0]["running"] == len(waiting), 30)
            load(server, "x", write_adapter(tmp_path / "x", 1))
        finally:
            post(server, "/resume")

    for each, seed in zip(waiting, (2, 0), strict=True):
        assert_same(each.result(), quiet[seed][0])
    assert_same(answer(server, 0, 0, model="x"), quiet[1][0])


def test_under_load_every_request_after_a_load_gets_that_adapter(server, quiet, tmp_path):
    before, stop, answered = restarts(server), threading.Event(), count()
    seeds = [step % len(SEEDS) for step in range(9)]
    steps = {"begun": 0, "done": 0}
    for name, seed in (("policy", 0), ("fixed 1", 1), ("fixed 2", 2)):
        load(server, name, write_adapter(tmp_path / "one folder", seed))

    def is_same(got, expected):
        with suppress(AssertionError):
            assert_same(got, expected)
            return True

    def client(name, question):
        while not stop.is_set():
            oldest = steps["done"]
            got = answer(server, question, model=name)
            allowed = seeds[oldest : steps["begun"] + 1] if name == "policy" else [int(name[-1])]
            assert any(is_same(got, quiet[seed][question]) for seed in allowed)
            next(answered)

    names = ["policy"] * 4 + ["fixed 1", "fixed 2"] * 2
    with ThreadPoolExecutor(len(names)) as threads:
        clients = [threads.submit(client, name, i % len(QUESTIONS)) for i, name in enumerate(names)]
        try:
            for step, seed in enumerate(seeds[1:], 1):
                steps["begun"] = step
                load(server, "policy", write_adapter(tmp_path / "one folder", seed))
                steps["done"] = step
                shutil.rmtree(tmp_path / "one folder")
                for engine in (0, 1):
                    assert_same(answer(server, 0, engine, model="policy"), quiet[seed][0])
        finally:
            stop.set()
    assert [each.result() for each in clients] and next(answered) >= len(names)
    assert restarts(server) == before


def test_copies_go_when_their_adapter_is_replaced_refused_or_unloaded(server, tmp_path):
    first, second = (write_adapter(tmp_path / str(seed), seed) for seed in (101, 102))
    bad = write_adapter(tmp_path / "bad", 103, ["base_model.model.astray.q_proj"])
    load(server, "policy", first)
    assert len(copies_of(first)) == 3
    load(server, "policy", second)
    post(server, "/v1/load_lora_adapter", 400, lora_name="bad", lora_path=bad)
    wait_until(lambda: not copies_of(first) + copies_of(bad), 30)
    assert len(copies_of(second)) == 3
    post(server, "/v1/unload_lora_adapter", lora_name="policy")
    wait_until(lambda: not copies_of(second), 30)


def test_a_new_engine_gets_adapters_whose_folders_are_gone_and_serves_without_a_broken_one(
    server, quiet, tmp_path
):
    load(server, "gone", write_adapter(tmp_path / "gone", 0))
    shutil.rmtree(tmp_path / "gone")
    load(server, "broken", broken := write_adapter(tmp_path / "broken", 104))
    expected = answer(server, model="broken")
    # The supervisor's copy is damaged. The other engine has the adapter in its cache, and keeps it.
    damaged = copies_of(broken)
    for file in damaged:
        file.write_bytes(b"damaged")

    kill(server, "engines", 0)()

    wait_until(lambda: ask(server, 0, 0).status_code == 200, 30)
    assert_same(answer(server, 0, 0), quiet["base"][0])
    assert_same(answer(server, 0, 0, model="gone"), quiet[0][0])
    refused = ask(server, 0, 0, model="broken")
    assert refused.status_code == 503 and "engine 0 lacks the adapter 'broken'" in refused.text
    for _ in range(4):
        assert_same(answer(server, model="broken"), expected)
    load(server, "broken", broken)
    assert_same(answer(server, 0, 0, model="broken"), expected)


def test_an_update_of_parts_of_fused_layers_keeps_the_rest_unless_a_sleep_dropped_it(
    server, quiet, qwen, tmp_path
):
    """Under LoRA, vLLM reloads layer by layer."""
    part = write_part(qwen, tmp_path / "part", "q_proj", "v_proj", "up_proj")
    reload(server, part)
    assert_same(answer(server), quiet["base"][0])

    post(server, "/sleep?level=2")
    try:
        rpc(server, "reset_weights")  # to zero, as a CPU drops nothing
        post(server, "/wake_up?tags=weights")
        assert "weight for k_proj" in reload(server, part, status=500)["error"]["message"]
    finally:
        reload(server, qwen)
        post(server, "/wake_up")
    wait_until(lambda: ask(server).status_code == 200, 30)
    assert_same(answer(server), quiet["base"][0])


def test_when_every_engine_is_behind_requests_fail_at_once_and_a_trainer_can_send(
    server, quiet, qwen, tmp_path
):
    load(server, "kept", write_adapter(tmp_path / "kept", 0))
    rpc(server, "scale", "language_model.model.norm.weight", 2)  # which no new engine can repeat
    try:
        for replaced in [kill(server, "engines", index) for index in (0, 1)]:
            replaced("behind")
        refused = ask(server)
        assert refused.status_code == 503 and "only the trainer has them" in refused.text
        assert server.http.get("/health").status_code == 200
        metrics = server.http.get("/metrics").text
        assert 'raypool_actors_ready{role="engine"} 0' in metrics and "raypool_healthy 1" in metrics
        part = write_part(qwen, tmp_path / "part", "o_proj")
        assert "the update lacks" in reload(server, part, status=500)["error"]["message"]
        assert ask(server).status_code == 503
    finally:
        reload(server, qwen)
    assert_same(answer(server), quiet["base"][0])
    assert_same(answer(server, model="kept"), quiet[0][0])
