"""How workers start. These share one embedded Ray with its fork server, and run in order."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import ray

from raypool.runtime.environment import Forks, actor_env, fork_server, runtime_env
from raypool.runtime.processes import own_bytes
from raypool.supervisor import cluster
from tests.support.servers import alive, wait_until


class Probe:
    def is_forked(self):
        return "vllm" in sys.modules

    def facts(self):
        from concurrent.futures import ThreadPoolExecutor

        import numpy as np
        import torch

        return {
            "threads": ThreadPoolExecutor(1).submit(torch.get_num_threads).result(),
            "mine": os.environ.get("MINE"),
            "set by vLLM": os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK"),
            "the server's own": os.environ.get("THP_MEM_ALLOC_ENABLE"),
            "exit status": subprocess.run(["false"], check=False).returncode,
            "has the path": "/set/later" in sys.path,
            "killed first": Path("/proc/self/oom_score_adj").read_text().strip() == "1000",
            "is small": 0 < own_bytes([psutil.Process()]) < 200e6,
            "random": (np.random.random(), torch.rand(1).item()),
        }

    def pid(self):
        return os.getpid()

    def child(self):
        return subprocess.Popen(["sleep", "600"]).pid


def probe(**env):
    how = runtime_env(actor_env() | env, cluster.forks())
    return ray.remote(num_cpus=0, runtime_env=how)(Probe).remote()


def running(script):
    def runs_it(process):
        with suppress(psutil.NoSuchProcess):
            return script in " ".join(process.cmdline())

    return [*filter(runs_it, alive(psutil.Process().children(recursive=True)))]


@pytest.fixture(scope="module")
def embedded():
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("ray._private.services._no_user_site", lambda: True)  # as under `python -s`
        patch.setenv("PYTHONPATH", "/set/later", prepend=os.pathsep)
        patch.setattr(sys, "path", [*sys.path, Path("not-a-string")])
        stack.enter_context(cluster.connected(None, print))
        wait_until(lambda: ray.get(probe().is_forked.remote()), 300)  # once it has imported
        yield stack


def test_a_users_own_wait_policy_is_not_overridden_by_a_spin_count(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    assert actor_env()["OMP_WAIT_POLICY"] == "active" and "GOMP_SPINCOUNT" not in actor_env()
    monkeypatch.delenv("OMP_WAIT_POLICY")
    assert (actor_env()["OMP_WAIT_POLICY"], actor_env()["GOMP_SPINCOUNT"]) == ("passive", "1000")


def test_a_worker_with_another_log_level_is_not_forked():
    forks = Forks("stand-in", {"VLLM_LOGGING_LEVEL": "WARNING"})
    assert runtime_env(forks.env | {"MORE": "1"}, forks)["py_executable"] == "stand-in"
    assert "py_executable" not in runtime_env({"VLLM_LOGGING_LEVEL": "INFO"}, forks)


def test_the_fork_server_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("RAYPOOL_FORK_SERVER", "0")
    with fork_server() as forks:
        assert forks is None


@pytest.mark.slow
def test_a_forked_worker_is_the_process_that_ray_meant_to_start(embedded):
    actors = [probe(OMP_NUM_THREADS=threads, MINE=threads) for threads in "12"]
    one, two = ray.get([actor.facts.remote() for actor in actors])
    assert all(ray.get([actor.is_forked.remote() for actor in actors]))
    assert all(a != b for a, b in zip(one.pop("random"), two.pop("random"), strict=True))
    same = {"set by vLLM": "1", "the server's own": None, "exit status": 1}
    same |= {"has the path": True, "killed first": True, "is small": True}
    assert (one, two) == (same | {"threads": 1, "mine": "1"}, same | {"threads": 2, "mine": "2"})


@pytest.mark.slow
def test_a_killed_worker_leaves_neither_its_children_nor_its_client(embedded):
    wait_until(lambda: not running("fork_client.py"), 30)
    actor = probe()
    family = [*map(psutil.Process, ray.get([actor.pid.remote(), actor.child.remote()]))]
    (client,) = running("fork_client.py")
    family[0].kill()
    wait_until(lambda: not alive([*family, client]), 30)


@pytest.mark.slow
def test_without_their_server_workers_go_on_start_plainly_and_end_with_ray(embedded):
    before = probe()
    worker = psutil.Process(ray.get(before.pid.remote()))
    server = worker.parent()
    assert "raypool.supervisor.fork_server" in server.cmdline()
    server.kill()
    wait_until(lambda: not alive([server]), 30)
    assert not ray.get(probe().is_forked.remote())
    assert ray.get(before.is_forked.remote())
    embedded.close()
    wait_until(lambda: not alive([worker]), 30)
    assert cluster.forks() is None
