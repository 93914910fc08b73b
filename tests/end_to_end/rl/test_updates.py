"""Weight updates from disk, by a sparse transport and by an extension, against stock's answers."""

import asyncio
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import httpx
import psutil
import pytest
from safetensors.torch import save_file
from vllm.distributed.weight_transfer.sparse_disk_engine import (
    SparseDiskTrainerInitInfo,
    SparseDiskTrainerWeightTransferEngine,
)
from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

from raypool import BadRequestError
from tests.end_to_end.rl.conftest import (
    IMAGES,
    QUESTIONS,
    ask,
    assert_serves,
    counting,
    kill,
    post,
    reload,
    rpc,
    training_pool,
)
from tests.support.prompts import GREEDY, assert_same, assert_same_check_fails, outcome
from tests.support.servers import KEY, wait_until
from tests.support.trained import weights_of

pytestmark = [pytest.mark.slow, pytest.mark.extended]
PROJECTOR, NORM = "visual.merger.linear_fc2.weight", "language_model.model.norm.weight"


@pytest.fixture(scope="module")
def server(versions, stock, tmp_path_factory):
    flags = ["--api-key", KEY, '--weight-transfer-config={"backend": "sparse_disk"}']
    folder = tmp_path_factory.mktemp("updates")
    with training_pool(versions["base"], folder, *flags, graphs="auto") as server:
        yield server


@pytest.fixture(autouse=True)
def on_the_base(server, versions, stock):
    post(server, "/wake_up")
    reload(server, versions["base"])
    assert_serves(server, stock("base"))


@pytest.fixture(scope="module")
def send_patches(pool, versions, tmp_path_factory):
    """vLLM's own trainer for `sparse_disk`, with the `Pool` as its client."""
    info = SparseDiskTrainerInitInfo(rank=0, patch_dir=str(tmp_path_factory.mktemp("patches")))
    trainer = SparseDiskTrainerWeightTransferEngine.trainer_init(info, client=pool)
    sent = [weights_of(versions["base"])]

    def send(version, between=None):
        old, patches = sent.pop(), []
        for name, weight in (new := weights_of(versions[version])).items():
            if len(changed := (weight != old[name]).flatten().nonzero().flatten()):
                values = weight.flatten()[changed]
                patches.append(
                    SparseWeightPatch(name, changed, values, full_shape=tuple(weight.shape))
                )
        sent.append(new)
        trainer.publish(patches)
        if between is None:
            return trainer.send_weights()
        pool.start_weight_update()
        between()
        pool.update_weights({"version": trainer.version})
        pool.finish_weight_update()

    return send


def test_the_versions_differ_where_they_should(stock):
    assert_same_check_fails(stock("tower")[0], stock("base")[0])
    assert_same(stock("tower")[-1], stock("base")[-1])
    assert_same_check_fails(stock("language")[-1], stock("base")[-1])
    assert_same_check_fails(stock("both")[0], stock("language")[0])


@pytest.mark.parametrize("way", ["reload", "sparse_disk", "extension"])
def test_each_kind_of_update_answers_as_a_fresh_stock_server(server, versions, stock, way, request):
    send = {
        "reload": lambda version: reload(server, versions[version]),
        "sparse_disk": lambda version: request.getfixturevalue("send_patches")(version),
        "extension": lambda version: rpc(server, "load_folder", versions[version]),
    }[way]
    all_again = len(IMAGES)
    steps = [("language", 0), ("both", all_again), ("tower", 0), ("base", all_again)]
    for version, encoded in [*steps, ("tower", all_again), ("base", all_again), ("base", 0)]:
        with counting(server, encoded):
            send(version)
            assert_serves(server, stock(version))
        assert (server.stats()["weights"]["tower"] is None) == (version in ("base", "language"))


def test_a_write_straight_into_a_parameter_reaches_both_encoders(server, pool, stock):
    (before,) = pool.encode(IMAGES[0], return_rows=True)

    rpc(server, "scale", PROJECTOR, 2)

    assert_same_check_fails(ask(server).json(), stock("base")[0])
    (after,) = pool.encode(IMAGES[0], return_rows=True)
    assert (after.key, after.layout) == (before.key, before.layout)
    assert after.tower and not before.tower and not after.rows.allclose(before.rows)
    rpc(server, "scale", PROJECTOR, 0.5)
    assert_serves(server, stock("base"))


def test_a_compiled_tower_stands_aside_until_its_weights_are_back(
    server, versions, stock, compiled
):
    def graphs():
        return {encoder["graphs"] for encoder in server.stats()["encoders"]}

    assert graphs() == {"ready"}
    reload(server, versions["tower"])
    assert graphs() == {"off"} and "updated" in server.stats()["encoders"][0]["eager_reason"]
    assert_serves(server, stock("tower"))
    reload(server, versions["base"])
    assert graphs() == {"ready"}
    assert_serves(server, stock("base"))


def test_a_frozen_tower_keeps_its_rows_through_all_that_a_trainer_does(server, versions, stock):
    with counting(server, encoded=0):
        for path in ("/pause", "/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"):
            post(server, path)
        post(server, "/sleep?level=2")
        assert all(
            actor["asleep"] for role in ("encoders", "engines") for actor in server.stats()[role]
        )
        assert post(server, "/wake_up?tags=weights").json()["status"] == "sleeping"
        reload(server, versions["language"])
        assert post(server, "/wake_up?tags=kv_cache").json()["status"] == "awake"
        assert_serves(server, stock("language"))


def test_weights_that_a_sleep_has_dropped_are_not_served_or_given_to_the_encoders(
    server, pool, versions, stock
):
    with counting(server, encoded=0):
        pool.sleep(level=2)
        pool.collective_rpc("reset_weights")  # to zero, as a CPU drops nothing
        pool.wake_up(["weights"])
        pool.collective_rpc("where")
        assert pool.wake_up(["kv_cache"])
        assert "level 2" in server.stats()["weights"]["detail"]
        reload(server, versions["language"])
        assert_serves(server, stock("language"))


def test_an_engine_that_cannot_wake_says_so_and_keeps_its_weights(server, pool, versions, stock):
    rpc(server, "load_folder", versions["both"])
    pool.engine(1).collective_rpc("fail_to_wake_once")
    pool.sleep()

    assert "the trainer has it" in post(server, "/wake_up", 500).text

    assert pool.engine(1).is_sleeping() and pool.wake_up()
    assert_serves(server, stock("both"))


async def test_calls_that_overlap_leave_the_engines_as_the_pool_says(server, pool, stock):
    for rest, undo in (
        (partial(pool.pause_async, "keep"), pool.resume_async),
        (pool.sleep_async, pool.wake_up_async),
    ):
        # Ray may deliver calls that leave together in either order, so the first must have begun.
        resting = asyncio.create_task(rest())
        while not (resting.done() or await pool.is_paused_async()):
            pass
        await asyncio.gather(resting, undo())
        assert not pool.is_paused()
    assert_serves(server, stock("base"))


def test_a_key_that_a_client_holds_survives_an_update(server, versions, stock):
    render = {"model": "tiny", "messages": QUESTIONS[0], "mm_payload": "none"}
    rendered = server.call("/v1/chat/completions/render", **render)
    assert not rendered["features"]["kwargs_data"]

    reload(server, versions["both"])

    params = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    answer = server.call("/inference/v1/generate", **rendered | {"sampling_params": params})
    assert answer["choices"][0]["token_ids"] == outcome(stock("both")[0])[1]


@pytest.mark.parametrize("victim", [None, "encoders", "engines", "router"])
def test_under_load_no_answer_is_older_than_its_request(server, pool, versions, stock, victim):
    """One token each, as a longer answer may rightly span two versions."""
    order = ["base", "both", "language", "tower", "base", "tower", "both", "base"]
    expected = {version: [outcome(each) for each in stock(version)] for version in order}
    stop, begun, done, answered = threading.Event(), [0], [0], count()

    def client(question):
        while not stop.is_set():
            oldest, response = done[0], ask(server, question, max_tokens=1)
            assert response.status_code == 200, response.text
            _, tokens, logprobs = outcome(response.json())
            allowed = (expected[version][question] for version in order[oldest : begun[0] + 1])
            assert any(
                tokens == t[:1] and logprobs == pytest.approx(p[:1], abs=1e-3)
                for _, t, p in allowed
            )
            next(answered)

    with ThreadPoolExecutor(7) as threads:
        clients = [threads.submit(client, question % len(IMAGES)) for question in range(6)]
        try:
            for step, version in enumerate(order[1:], 1):
                time.sleep(0.5)
                if step % 2:
                    pool.pause("keep", clear_cache=False)
                begun[0] = step
                updating = threads.submit(reload, server, versions[version])
                if step == 3 and victim == "router":
                    psutil.Process(server.stats()["router"]["pid"]).kill()
                elif step == 3 and victim:
                    replaced = kill(server, victim, 0)
                updating.result()
                done[0] = step
                pool.resume()
        finally:
            stop.set()
    assert [each.result() for each in clients] and next(answered) > len(order)
    if victim in ("encoders", "engines"):
        replaced()
    assert_serves(server, stock("base"))


def test_a_request_that_a_pause_kept_goes_on_with_the_new_tower(server, pool, versions, stock):
    pool.pause("keep", clear_cache=False)
    with ThreadPoolExecutor() as threads:
        kept = [threads.submit(ask, server, question) for question in range(len(IMAGES))]
        wait_until(lambda: sum(e["running"] for e in server.stats()["engines"]) == len(kept), 30)
        reload(server, versions["both"])
        assert pool.is_paused() and not any(each.done() for each in kept)
        pool.resume()
    for each, expected in zip(kept, stock("both"), strict=False):
        assert_same(each.result().json(), expected)


def test_an_answer_that_has_begun_goes_on_as_a_new_request_on_the_new_weights_would(
    server, pool, versions
):
    long = {"max_tokens": 300, "return_weight_versions": True}
    with ThreadPoolExecutor() as threads:
        before = sum(engine["tokens"] for engine in server.stats()["engines"])
        running = threads.submit(ask, server, **long)
        wait_until(lambda: sum(e["tokens"] for e in server.stats()["engines"]) > before, 30)
        pool.pause("keep", clear_cache=False)
        reload(server, versions["tower"])
        pool.update_weight_version("a new tower")
        pool.resume()
    answer = running.result().json()
    (prompt, tokens, logprobs), (_, span) = outcome(answer), answer["choices"][0]["weight_versions"]

    rendered = server.call("/v1/chat/completions/render", model="tiny", messages=QUESTIONS[0])
    rendered |= {"token_ids": prompt + tokens[: span["start"]], "cache_salt": "apart"}
    params = {"temperature": 0, "max_tokens": 1, "logprobs": 0}
    (fresh,) = server.call("/inference/v1/generate", **rendered | {"sampling_params": params})[
        "choices"
    ]
    assert fresh["token_ids"] == [tokens[span["start"]]]
    assert fresh["logprobs"]["content"][0]["logprob"] == pytest.approx(
        logprobs[span["start"]], abs=1e-4
    )


def test_a_pause_aborts_or_waits_and_refuses_as_stocks_does(server, pool):
    for mode, reason in (("abort", "abort"), ("wait", "length")):
        with ThreadPoolExecutor() as threads:
            running = threads.submit(ask, server, max_tokens=250)
            wait_until(lambda: any(e["kv_cache_share"] for e in server.stats()["engines"]), 30)
            post(server, f"/pause?mode={mode}")
            assert running.result().json()["choices"][0]["finish_reason"] == reason
        refused = ask(server)
        assert refused.status_code == 503 and "Generation is paused" in refused.text
        post(server, "/v1/pool/reset_cache")
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        post(server, "/resume")
        assert ask(server).status_code == 200

    pool.engine(0).pause()
    assert [pool.engine(index).is_paused() for index in (0, 1)] == [True, False]
    assert [ask(server).status_code for _ in range(4)] == [200] * 4


def test_a_new_actor_gets_the_weights_the_version_and_the_pause(server, pool, versions, stock):
    reload(server, versions["both"])
    pool.update_weight_version("step 7")
    pool.engine(1).pause()

    for replaced in [
        kill(server, *each) for each in (("engines", 1), ("encoders", 0), ("encoders", 1))
    ]:
        replaced()

    assert ask(server, engine=1).status_code == 503
    pool.resume()
    pool.reset_cache()
    assert_serves(server, stock("both"))
    (span,) = ask(server, engine=1, return_weight_versions=True).json()["choices"][0][
        "weight_versions"
    ]
    assert "step 7" in span.values() and pool.get_weight_version() == "step 7"


def test_an_engine_that_dies_in_a_transfer_catches_up_after_it(server, stock, send_patches):
    def replace_an_engine():
        assert "waits for the end" in kill(server, "engines", 0)("behind")["behind"]

    send_patches("both", between=replace_an_engine)

    wait_until(lambda: server.stats()["engines"][0]["state"] == "ready", 60)
    assert_serves(server, stock("both"))


def test_an_engine_without_the_weights_stays_out_until_they_come(server, versions, stock, tmp_path):
    began, gate = tmp_path / "began", tmp_path / "gate"
    with ThreadPoolExecutor() as threads:
        updating = threads.submit(
            rpc, server, "load_slowly", versions["both"], str(began), str(gate)
        )
        wait_until(began.exists, 30)
        replaced = kill(server, "engines", 1)
        gate.touch()
        updating.result()

    assert "only the trainer has them" in replaced("behind")["behind"]
    wait_until(lambda: "Engine 1 gets no requests: it lacks the current" in server.log, 30)
    assert_serves(server, stock("both"), engines=[None] * 3)
    rpc(server, "load_folder", versions["language"])
    assert_serves(server, stock("language"))


def test_an_update_that_fails_half_way_stops_the_pool_until_it_comes_again(
    server, versions, stock, tmp_path
):
    broken = shutil.copytree(versions["both"], tmp_path / "broken")
    weights = weights_of(broken)
    weights[max(weights)] = weights[max(weights)][:3].clone()
    save_file(weights, broken / "model.safetensors")

    reload(server, versions["both"], engine=0)
    assert server.stats()["weights"]["state"] == "updating"
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(ask, server, engine=0)
        wait_until(lambda: any(e["running"] for e in server.stats()["engines"]), 30)
        reload(server, broken, engine=1, status=500)

        weights = server.stats()["weights"]
        assert (
            weights["state"] == "failed"
            and "reload_weights failed on engine 1" in weights["detail"]
        )
        for engine in (0, 1):
            refused = ask(server, engine=engine)
            assert refused.status_code == 503 and "sent again" in refused.text
        assert server.http.get("/health").status_code == 200 and not waiting.done()
        assert "raypool_weights_failed 1" in server.http.get("/metrics").text
        reload(server, versions["both"])

    assert "raypool_weights_failed 0" in server.http.get("/metrics").text
    assert_same(waiting.result().json(), stock("both")[0])
    assert_serves(server, stock("both"))


def test_engines_that_end_with_different_weights_answer_nothing(server, versions, stock):
    assert (
        "different weights" in rpc(server, "scale", NORM, 2, only=1, status=500)["error"]["message"]
    )
    assert ask(server).status_code == 503
    for engine in (0, 1):
        reload(server, versions["language"], engine=engine)
    assert_serves(server, stock("language"))


def test_a_call_that_changes_nothing_costs_nothing(server, pool, stock, tmp_path):
    before = server.stats()["weights"]

    assert [rank["index"] for rank in pool.collective_rpc("where")] == [0, 1]
    assert [rank["index"] for rank in pool.engine(1).collective_rpc("where")] == [0]
    assert "no weights at" in reload(server, tmp_path, status=400)["error"]["message"]
    assert "no method 'wher'" in rpc(server, "wher", status=400)["error"]["message"]
    assert "no attribute" in rpc(server, "scale", "nothing", 2, status=500)["error"]["message"]
    assert "start_weight_update" in post(server, "/finish_weight_update", 500).text
    assert "no engine 2" in post(server, "/engines/2/pause", 404).text
    assert "tags must be" in post(server, "/wake_up?tags=weight", 400).text
    with pytest.raises(BadRequestError, match="mode must be"):
        pool.pause("hold")

    assert server.stats()["weights"] == before
    with counting(server, encoded=0):
        assert_serves(server, stock("base"))


def test_stocks_checker_sees_every_engine_and_its_tower(server):
    checksums = post(server, "/weight_checker", action="checksum").json()["checksums"]
    assert {f"dp{index}:pp0:pcp0:tp0:{PROJECTOR}" for index in (0, 1)} <= checksums.keys()
    rpc(server, "scale", PROJECTOR, 2)
    compared = post(server, "/weight_checker", action="compare", baseline=checksums).json()
    assert [name.rpartition(":")[2] for name in compared["mismatches"]] == [PROJECTOR] * 2


def test_the_routes_need_the_key(server):
    for path in ("/pause", "/collective_rpc", "/engines/0/sleep", "/v1/load_lora_adapter"):
        assert httpx.post(server.url + path).status_code == 401
    assert httpx.get(f"{server.url}/engines/0/health").status_code == 200


async def test_the_calls_can_be_awaited(pool, versions, stock):
    await pool.sleep_async()
    assert await pool.is_sleeping_async() and await pool.wake_up_async()
    await pool.collective_rpc_async("reload_weights", kwargs={"weights_path": versions["tower"]})
    assert_same(await pool.chat_async(QUESTIONS[0], **GREEDY), stock("tower")[0])
