"""The pool's real actors, placed on Ray with eight logical GPUs. They load nothing."""

import asyncio

import psutil
import pytest
import ray
import torch

from raypool import Config, ConfigError, Pool
from raypool.errors import StartupError
from raypool.runtime.calls import call
from raypool.runtime.environment import Forks, frontend_env, runtime_env
from raypool.supervisor.launcher import Launcher
from raypool.supervisor.nodes import place_when_possible, survey
from raypool.supervisor.policy.placement import place
from raypool.supervisor.roles import ENCODER, ENGINE
from tests.support.servers import alive, wait_until

pytestmark = pytest.mark.slow

ALL = [str(gpu) for gpu in range(8)]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        ray.init("local", num_cpus=2, num_gpus=8, include_dashboard=False)
        yield
        ray.shutdown()


def free_gpus():
    return survey()[0].free_gpus


@pytest.fixture
async def launch():
    launchers = []

    async def launch(**sections):
        config = Config(model="none", **sections)
        launchers.append(Launcher(config))
        launched = await launchers[-1].create(place(config, survey()))
        await asyncio.to_thread(wait_until, lambda: free_gpus() == 0, 30)
        return [[each.process.gpus for _, each in launched[role]] for role in (ENGINE, ENCODER)]

    yield launch
    for launcher in launchers:
        await launcher.stop()
    wait_until(lambda: free_gpus() == 8, 60)


@pytest.mark.parametrize("span", [4, pytest.param(1, marks=pytest.mark.extended)])
async def test_engines_fill_the_gpus_and_each_gpu_has_an_encoder(launch, span):
    engine = {"args": {"tensor_parallel_size": span}}
    engines, encoders = await launch(engine=engine, router={"encode_on": "encoders"})
    assert [len(gpus) for gpus in engines] == [span] * (8 // span)
    assert sorted(gpu for gpus in engines for gpu in gpus) == ALL
    assert encoders == [(gpus[rank],) for rank in range(span) for gpus in engines]


async def test_six_engines_and_two_dedicated_encoders(launch):
    engines, encoders = await launch(encoder={"replicas": 2, "gpus": 1})
    assert (len(engines), len(encoders)) == (6, 2)
    assert sorted(gpu for gpus in engines + encoders for gpu in gpus) == ALL


@pytest.mark.extended
async def test_an_actor_that_has_long_been_frozen_is_ended_and_frees_its_gpus():
    launcher = Launcher(config := Config(model="none", engine={"replicas": 1}))
    engine = await launcher.launch(ENGINE, "engine", place(config, survey()).engines[0])
    frozen = psutil.Process(engine.process.pid)
    frozen.suspend()
    try:
        with pytest.raises(TimeoutError):  # as a health check does
            await asyncio.wait_for(call(engine.actor.status.remote(), "engine"), 1)
        await asyncio.sleep(15)  # with `dismiss`'s wait, until gRPC gives up connecting to it
        await launcher.dismiss(engine.actor)
        wait_until(lambda: not alive([frozen]) and free_gpus() == 8, 30)
    finally:
        for process in alive([frozen]):
            process.kill()


async def test_an_actor_with_a_gpu_is_not_forked():
    config = Config(model="none")
    launcher, whole = Launcher(config, forks=Forks("false", {})), place(config, survey())
    try:
        engine = await launcher.launch(ENGINE, "engine", whole.engines[0])
        encoder = await launcher.launch(ENCODER, "encoder", whole.encoders[0], engine)
        assert encoder.process.gpus == engine.process.gpus != ()
    finally:
        await launcher.stop()
    wait_until(lambda: free_gpus() == 8, 60)


@pytest.mark.extended
@pytest.mark.parametrize("args", [{}, {"kv_transfer_config": {"kv_connector": "Mooncake"}}])
async def test_only_an_engine_with_peers_may_advertise_its_node(monkeypatch, args):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.2")  # which holds for the head alone
    asked, config = [], Config(model="none", engine={"replicas": 1, "args": args})

    def noting(env, forks):
        asked.append(env)
        return runtime_env(env, forks)

    monkeypatch.setattr("raypool.supervisor.launcher.runtime_env", noting)
    launcher = Launcher(config)
    try:
        await launcher.create(place(config, survey()))
    finally:
        await launcher.stop()
    assert sum("VLLM_HOST_IP" not in env for env in asked) == (1 if args else 0)
    await asyncio.to_thread(wait_until, lambda: free_gpus() == 8, 60)


def test_a_config_that_does_not_fit_says_what_is_missing():
    config = {"model": "none", "engine": {"replicas": 8}, "encoder": {"gpus": 1}}
    with pytest.raises(ConfigError, match=r"needs 9 GPU.*1 missing.*8 of 8"):
        Pool(config)


async def test_a_pool_asks_for_nodes_while_the_gpus_are_busy_and_then_takes_them():
    def asked():
        groups = ray.util.placement_group_table().values()
        return [[*group["bundles"].values()] for group in groups if group["state"] == "PENDING"]

    ray.get((busy := ray.util.placement_group([{"GPU": 1}])).ready())
    wait_until(lambda: free_gpus() == 7, 30)
    config = Config(model="none", engine={"replicas": 8}, wait_for_nodes_s=60)
    waiting = asyncio.create_task(place_when_possible(config, print))
    assert await asyncio.to_thread(wait_until, asked, 30) == [[{"GPU": 1}] * 8]
    ray.util.remove_placement_group(busy)
    assert len((await waiting).engines) == 8
    await asyncio.to_thread(wait_until, lambda: not asked() and free_gpus() == 8, 30)


def test_an_actor_that_sees_no_gpu_where_ray_has_some_refuses_to_start():
    if torch.cuda.device_count():
        pytest.skip("this machine has a GPU")
    with pytest.raises(StartupError, match="placed on a GPU, but its process sees none"):
        asyncio.run(ENCODER.actor_class().check_gpu())


def test_front_ends_have_two_malloc_arenas_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert frontend_env(config := Config(model="m"))["MALLOC_ARENA_MAX"] == "2"
    monkeypatch.setenv("MALLOC_ARENA_MAX", "8")
    assert frontend_env(config)["MALLOC_ARENA_MAX"] == "8"
