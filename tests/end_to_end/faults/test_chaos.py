"""Under steady load, each kind of actor dies in turn, and then a whole node."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from tests.end_to_end.faults.conftest import actors, load, new_image, wait_until_whole
from tests.support.backends import file
from tests.support.prompts import data_uri, user
from tests.support.servers import alive, wait_until
from tests.support.wire import refusal

pytestmark = pytest.mark.slow


@contextmanager
def steady_load(server, check):
    """New images, cached ones and /health, which must agree with what /v1/pool shows."""
    healths = []

    def request(count):
        number = count // 2 % 4
        check(number, file(number, 128) if count % 2 else None, cost=128, seconds=0.05)

    def poll(_):
        healths.append(server.http.get("/health").status_code)

    with load(request) as done, load(poll, clients=1):
        wait_until(lambda: len(done) > 8)
        yield healths
        served = len(done)
        wait_until(lambda: len(done) > served + 8, 60)


@pytest.fixture
def steady(server, check):
    with steady_load(server, check) as healths:
        yield healths


def kill(server, *pids, how=signal.SIGKILL):
    """Returns once they have been replaced."""
    before = sum(actor["restarts"] for actor in actors(server.stats()))
    for pid in pids:
        os.kill(pid, how)
    wait_until(lambda: sum(a["restarts"] for a in actors(server.stats())) >= before + len(pids), 90)
    return wait_until_whole(server)


def test_a_dead_preprocessor_or_encoder_costs_no_request_and_no_health(server, steady):
    for role in ("preprocessors", "encoders"):
        pid = server.stats()[role][0]["pid"]
        assert kill(server, pid)[role][0]["pid"] != pid
    assert set(steady) == {200}


def test_with_every_encoder_dead_health_says_so_and_requests_wait(server, steady):
    kill(server, *(encoder["pid"] for encoder in server.stats()["encoders"]))
    assert 503 in steady and server.http.get("/health").status_code == 200


def test_a_dead_router_restarts_empty_and_its_callers_retry(server, steady):
    def source(image):
        return server.call("/v1/encode", images=[image])["data"][0]["source"]

    image = data_uri(new_image(0))
    assert [source(image), source(image)] == ["miss", "hit"]
    kill(server, server.stats()["router"]["pid"])
    assert source(image) == "miss"
    assert server.http.get("/health").status_code == 200


def test_a_stuck_encoder_is_replaced_and_its_work_moves(server, check, tmp_path):
    check(1, hangs_once=str(tmp_path / "hung"))
    assert any("stuck_after_s" in (e["last_failure"] or "") for e in server.stats()["encoders"])


@pytest.mark.extended
def test_a_frozen_preprocessor_is_replaced(server, steady):
    frozen = psutil.Process(server.stats()["preprocessors"][0]["pid"])
    assert (
        "silent" in kill(server, frozen.pid, how=signal.SIGSTOP)["preprocessors"][0]["last_failure"]
    )
    wait_until(lambda: not alive([frozen]), 60)


@pytest.mark.extended
def test_health_asks_no_actor_and_a_scrape_does_not_wait_a_frozen_one_out(server):
    frozen = psutil.Process(server.stats()["preprocessors"][0]["pid"])
    frozen.suspend()
    try:
        assert [server.http.get(path).status_code for path in ("/health", "/metrics")] == [200] * 2
        # Had either waited for its answer, it would have been found unresponsive by now.
        assert server.stats()["preprocessors"][0]["state"] == "ready"
    finally:
        frozen.resume()


@pytest.mark.extended
def test_a_replacement_refuses_a_checkpoint_that_was_overwritten(server, cluster, check):
    (weights,) = (cluster.folder / "text").glob("*.safetensors")
    original = weights.read_bytes()

    def overwrite(content):
        weights.unlink()  # as the running engines may have it mapped
        weights.write_bytes(content)

    overwrite(original[:-4] + b"\1\2\3\4")
    try:
        os.kill(server.stats()["engines"][0]["pid"], signal.SIGKILL)
        cause = "model.safetensors is not as it was"
        wait_until(lambda: cause in str(server.stats()["engines"][0]["last_failure"]), 120)
        check(0)
    finally:
        overwrite(original)
    wait_until_whole(server)


@pytest.mark.extended
def test_a_reset_waits_for_an_engine_that_is_silent_for_a_while(server):
    engine = psutil.Process(server.stats()["engines"][0]["pid"])
    with ThreadPoolExecutor() as threads:
        engine.suspend()
        try:
            wait_until(lambda: server.stats()["engines"][0]["state"] == "unresponsive", 30)
            reset = threads.submit(server.call, "/v1/pool/reset_cache")
            assert not wait([reset], timeout=2).done
        finally:
            engine.resume()
    assert "entries_dropped" in reset.result()
    assert wait_until_whole(server)["engines"][0]["pid"] == engine.pid


@pytest.mark.parametrize(
    "role", ["encoder", pytest.param("preprocessor", marks=pytest.mark.extended)]
)
def test_an_image_that_kills_its_workers_fails_alone_after_three(server, steady, role):
    def restarts():
        return sum(actor["restarts"] for actor in wait_until_whole(server)[f"{role}s"])

    before, deadly = restarts(), new_image(0, kills=role)
    for _ in range(2):
        response = server.post([user(deadly)], max_tokens=1)
        assert response.status_code == 500
        assert f"image 1: 3 {role}s died or stuck on it" in response.text
    assert restarts() == before + 3


def test_an_engine_killed_hard_leaves_no_child_and_only_its_stream_fails(server, check):
    engine = psutil.Process(server.stats()["engines"][0]["pid"])
    children = engine.children(recursive=True)
    (region,) = {m.path for m in engine.memory_maps() if m.path.startswith("/dev/shm/#")}
    assert not Path(region).exists()  # so it goes with the last process that maps it
    long = {"messages": [user("Hi")], "max_tokens": 600, "ignore_eos": True}
    on_it = {"headers": {"X-data-parallel-rank": "0"}, "url": "/v1/chat/completions"}
    with (
        ThreadPoolExecutor() as threads,
        steady_load(server, check) as healths,
        server.http.stream("POST", json=long | {"stream": True}, **on_it) as stream,
    ):
        whole = threads.submit(server.http.post, json=long, **on_it)
        wait_until(lambda: server.stats()["engines"][0]["running"] >= 2)
        engine.kill()
        *_, last, done = filter(None, stream.iter_lines())
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == 503
        assert done == "data: [DONE]"
        wait_until(lambda: not alive(children), 30, "the engine's children to end")
    assert whole.result().json()["usage"]["completion_tokens"] == 600
    assert children and set(healths) == {200}
    assert f"{whole.result().headers['x-request-id']}' is tried again" in server.log


def test_the_only_request_of_a_core_that_crashes_reaches_no_other_engine(server, check):
    wait_until_whole(server)
    engine = psutil.Process(server.stats()["engines"][0]["pid"])
    (core,) = (child for child in engine.children() if "EngineCor" in child.name())
    body = {"prompt": "A request that is blamed", "max_tokens": 600, "ignore_eos": True}
    post = partial(server.http.post, "/v1/completions", json=body)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(post, headers={"X-data-parallel-rank": "0"})
        wait_until(lambda: server.stats()["engines"][0]["running"])
        kill(server, core.pid, how=signal.SIGUSR2)  # unlike SIGKILL, no operator's doing
    assert "this was its only request" in refusal(first.result(), 500)
    assert "has crashed on this request" in refusal(post(), 500)
    check(0)


@pytest.mark.extended
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_an_engine_is_restarted_for_its_core(server, steady, how):
    engine = psutil.Process(server.stats()["engines"][1]["pid"])
    (core,) = (child for child in engine.children() if "EngineCor" in child.name())
    assert kill(server, core.pid, how=how)["engines"][1]["pid"] != engine.pid
    wait_until(lambda: not alive([core, engine]), 60)
    assert set(steady) == {200}


@pytest.mark.extended
def test_in_a_job_a_dead_actor_is_a_retry_and_overload_is_a_wait(server, cluster):
    images = (data_uri(new_image(n % 4, cost=128, seconds=0.2)) for n in range(149))
    images = [data_uri(new_image(0, cost=128, gate=str(gate := cluster.folder / "gate"))), *images]
    rows = "\n".join(json.dumps({"prompt": "Hi", "image": image}) for image in images)
    (cluster.folder / "in.jsonl").write_text(rows)
    words = ["batch", "--attach", "default", "--input", "in.jsonl", "--output", "out"]
    with ThreadPoolExecutor() as threads:
        job = threads.submit(
            cluster.run, "raypool", *words, "--max-tokens", 2, "--address", cluster.address
        )
        # Parts start in any order, so others may be done before the first image is admitted.
        wait_until(lambda: job.done() or gate.with_suffix(".reached").exists())
        before = {*cluster.folder.glob("out/*.parquet")}
        wait_until(lambda: job.done() or {*cluster.folder.glob("out/*.parquet")} - before)
        # Encoding overlaps generation: these answers came while the first image was in a tower.
        assert not job.done() and server.stats()["router"]["encoding"]
        gate.touch()
        stats = server.stats()
        for actor in (stats["router"], stats["encoders"][0], stats["engines"][0]):
            os.kill(actor["pid"], signal.SIGKILL)
    assert "150 of 150 rows" in job.result()
    table = pq.read_table(cluster.folder / "out")
    assert table["error"].null_count == 150 and len(set(table["text"].to_pylist())) == 4


@pytest.mark.extended
def test_a_lost_node_is_a_miss_and_its_actors_move(server, cluster, check, steady):
    cached = [new_image(n % 4, cost=128, seconds=0.1) for n in range(8)]
    with ThreadPoolExecutor(2) as threads:  # two at once, so that both nodes hold some
        [*threads.map(lambda n: check(n % 4, cached[n], cost=128), range(8))]
    before = server.stats()
    assert len({actor["node"] for actor in before["encoders"]}) == 2

    cluster.kill(cluster.worker)

    for n, image in enumerate(cached):
        check(n % 4, image, cost=128)
    wait_until(lambda: {a["node"] for a in actors(server.stats())} == {before["router"]["node"]})
    wait_until_whole(server)
    assert set(steady) == {200}
