"""A pool at Qwen3-VL-8B's real shapes on an 80 GB GPU. Large tensors are only allocated."""

import re
from contextlib import contextmanager

import pytest

from raypool import Config
from raypool.bench.qwen import with_random_8b
from tests.end_to_end.rl.conftest import kill, post
from tests.gpu.conftest import COMPILATION
from tests.simulated_gpu.machine import CONTEXT_MIB
from tests.support.prompts import data_uri, picture, user
from tests.support.servers import raypool_serve

pytestmark = [pytest.mark.slow, pytest.mark.extended]

GPU_MIB = 81_559


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine(memory_mib=GPU_MIB, max_computed_bytes=256 << 10)


@contextmanager
def serving(machine, folder, encode_on):
    config = with_random_8b(Config(model="random-8b"), folder)
    flags = ["--max-num-seqs=4", "--enable-sleep-mode", COMPILATION]
    options = {"env": machine.env | {"VLLM_SERVER_DEV_MODE": "1"}, "flags": flags}
    pool = {"model": config.model, "engine": {"updatable": False, "args": config.engine.args}}
    pool["router"] = {"encode_on": encode_on}
    with machine.checked(), raypool_serve(pool, machine.folder, **options) as server:
        yield server


@pytest.fixture(scope="module")
def without_own_tower(new_machine, tmp_path_factory):
    """The KV cache's tokens if only the encoder encodes, and so needs room for any image."""
    machine = new_machine(memory_mib=GPU_MIB, max_computed_bytes=256 << 10)
    with serving(machine, tmp_path_factory.mktemp("8b"), "encoders") as server:
        assert round(server.stats()["engines"][0]["weight_bytes"] / 2**20) == 15_623
        print(f"encoders alone: {used_mib(server, machine)} MiB; KV cache: {kv_tokens(server)}")
        return kv_tokens(server)


@pytest.fixture(scope="module")
def server(machine, without_own_tower, tmp_path_factory):
    with serving(machine, tmp_path_factory.mktemp("8b"), "auto") as server:
        yield server


def kv_tokens(server):
    return int(re.search(r'kv_cache_size_tokens="(\d+)"', server.http.get("/metrics").text)[1])


def used_mib(server, machine):
    stats = server.stats()
    return [machine.used_mib(stats[role][0]["pid"]) for role in ("encoders", "engines")]


def test_the_engine_takes_what_the_encoder_leaves(server, machine, without_own_tower):
    (encoder,), (engine,) = server.stats()["encoders"], server.stats()["engines"]
    assert encoder["graphs"] == "ready", encoder["eager_reason"]
    assert round(encoder["weight_bytes"] / 2**20) == 1099
    assert round(engine["weight_bytes"] / 2**20) == 15_623 + 1099
    encoder_mib, engine_mib = used_mib(server, machine)
    print(f"encoder: {encoder_mib:.0f} MiB; engine: {engine_mib:.0f} MiB; KV: {kv_tokens(server)}")
    assert kv_tokens(server) >= without_own_tower
    assert encoder_mib < 3 << 10
    assert 0.95 * GPU_MIB < encoder_mib + engine_mib <= GPU_MIB


def test_an_encoder_has_all_its_memory_from_the_start(server, machine):
    def pinned():
        sizes = machine.events(server.stats()["encoders"][0]["pid"], "pinned")
        return [size for size in sizes if size >= 64 << 10]

    before, pinned_before = used_mib(server, machine)[0], pinned()
    print(f"pinned: {sum(pinned_before) >> 20} MiB")

    for seed, size in enumerate([(448, 448), (1920, 1080), (1920, 1080), (4096, 4096)]):
        answer = server.chat([user(picture(seed, size))], max_tokens=1)

    assert answer["usage"]["prompt_tokens"] > 16_384
    in_engines = server.stats()["router"]["images_encoded_in_engines"]
    print(f"largest item: {(most := server.stats()['router']['max_batch_cost'])} tokens")
    assert f"items of over {most:,} tokens" in server.log and most > 2048
    fitting = most // 64 * 32  # the height of an image that is 64 tokens wide
    for seed, size in enumerate([(1920, 1080), (2048, fitting), (2048, fitting + 32)], 10):
        server.call("/v1/encode", images=[data_uri(picture(seed, size))])

    assert server.stats()["router"]["images_encoded_in_engines"] == in_engines + 1
    assert used_mib(server, machine)[0] <= before
    assert pinned() == pinned_before


def test_a_replacement_fits_in_the_memory_that_the_dead_encoder_has_left(server, machine):
    before = used_mib(server, machine)[0]
    assert kill(server, "encoders", 0)()["graphs"] == "ready"
    assert 0.9 * before < used_mib(server, machine)[0] <= before


def test_an_encoder_that_sleeps_holds_next_to_nothing(server, machine):
    post(server, "/sleep?level=1")
    try:
        encoder_mib, _ = used_mib(server, machine)
    finally:
        post(server, "/wake_up")
    print(f"asleep: {encoder_mib:.0f} MiB")
    assert encoder_mib - CONTEXT_MIB <= 8
