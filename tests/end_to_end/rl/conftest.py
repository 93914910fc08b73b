"""The tiny Qwen3-VL in four versions, what fresh stock servers say on each, and pools to train."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import psutil
import pytest
import ray

from raypool import Pool
from raypool.runtime.private import start_embedded
from tests.support.prompts import GREEDY, assert_same, picture, user
from tests.support.servers import raypool_serve, stock_vllm, wait_until
from tests.support.trained import write_adapter, write_versions

SWITCHES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
IMAGES = [picture(seed, (192, 160)) for seed in range(3)]
FLAGS = ["--served-model-name", "tiny", "--max-model-len=512", "--block-size=32"]
QUESTIONS = [[user(image, "Look closely. " * 40)] for image in IMAGES] + [[user("Name a colour.")]]
"""They are long enough for the prefix cache to cover their images."""


@pytest.fixture(scope="package")
def versions(qwen, tmp_path_factory):
    return write_versions(qwen, tmp_path_factory.mktemp("versions"))


@pytest.fixture(scope="package")
def adapters(tmp_path_factory):
    parent = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(parent / name, seed) for seed, name in enumerate(("red", "blue"))}


@pytest.fixture(scope="package")
def stock(versions, adapters, tmp_path_factory):
    """The answers of a server that was started on a version. The base's has the adapters too."""

    @cache
    def answers(version):
        models, flags = ["tiny"], FLAGS
        if version == "base":
            models += adapters
            flags = [*flags, "--enable-lora", "--lora-modules", *map("=".join, adapters.items())]
        with stock_vllm(versions[version], tmp_path_factory.mktemp("stock"), flags=flags) as server:
            return {m: [server.chat(q, model=m, **GREEDY) for q in QUESTIONS] for m in models}

    return lambda name: answers("base")[name] if name in adapters else answers(name)["tiny"]


@contextmanager
def training_pool(model, folder, *flags, recovery=None, encode_on="encoders", **encoder):
    """Two engines, two encoders and two listeners, on a Ray that a `Pool` can attach to."""
    config = {
        "model": model,
        "encoder": {"replicas": 2, "graphs": "off", **encoder},
        "server": {"replicas": 2},
        "recovery": recovery or {},
        "router": {"encode_on": encode_on},
    }
    config["engine"] = {"replicas": 2, "args": {"kv_cache_memory_bytes": "64M"}}
    config["preprocessor"] = {"replicas": 1}
    start_embedded(include_dashboard=False)
    flags += ("--worker-extension-cls=tests.support.trainer.Extension", "--enable-sleep-mode")
    flags += (*FLAGS, "--address", ray.get_runtime_context().gcs_address)
    try:
        with raypool_serve(config, folder, env=os.environ | SWITCHES, flags=flags) as server:
            yield server
    finally:
        ray.shutdown()


@pytest.fixture(scope="module")
def pool(server):
    """Attached to the `server` of the module that asks for it."""
    with Pool.attach() as pool:
        yield pool


def ask(server, question=0, engine=None, **fields):
    prefix = "" if engine is None else f"/engines/{engine}"
    body = {"messages": QUESTIONS[question], **GREEDY, **fields}
    return server.http.post(f"{prefix}/v1/chat/completions", json=body)


def assert_serves(server, expected, engines=(0, 1), **fields):
    for engine in engines:
        for question, answer in enumerate(expected):
            response = ask(server, question, engine, **fields)
            assert response.status_code == 200, response.text
            assert_same(response.json(), answer)


def post(server, path, status=200, **body):
    response = server.http.post(path, json=body or None)
    assert response.status_code == status, response.text
    return response


def rpc(server, method, *args, engine=None, status=200, **kwargs):
    path = "/collective_rpc" if engine is None else f"/engines/{engine}/collective_rpc"
    return post(server, path, status, method=method, args=args, kwargs=kwargs).json()


def fields_of(weights):
    shapes = [[*weight.shape] for weight in weights.values()]
    return {"names": [*weights], "dtype_names": ["float32"] * len(weights), "shapes": shapes}


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [each.result() for each in [threads.submit(call) for call in calls]]


def reload(server, folder, **options):
    return rpc(server, "reload_weights", weights_path=str(folder), **options)


@contextmanager
def counting(server, encoded, decoded=0):
    before = server.stats()
    yield
    after = server.stats()
    counts = [after[name] - before[name] for name in ("images_encoded", "images_decoded")]
    assert counts == [encoded, decoded]


def kill(server, role, index):
    """Returns what waits until its replacement has a state."""
    before = server.stats()[role][index]
    psutil.Process(before["pid"]).kill()

    def replaced(state="ready"):
        def now():
            actor = server.stats()[role][index]
            is_new = actor["restarts"] > before["restarts"] and actor["pid"] != before["pid"]
            is_judged = "being brought" not in (actor["behind"] or "")
            return is_new and is_judged and actor["state"] == state and actor

        return wait_until(now, 200, f"the new one of the {role} to be {state}")

    return replaced
