"""vLLM's real CUDA configs for an engine and its tower, on GPUs that are only described."""

import json
import subprocess
import sys

import pytest

from raypool import Config
from raypool.supervisor.policy.placement import Node, place

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SHARES = 0.9, 0.08
"""Of the GPU: what is free, and what the encoder holds. Another program has the rest."""
ARGS = {
    "one GPU": {},
    "tensor parallel": {"tensor_parallel_size": 2},
    "training": {
        "tensor_parallel_size": 2,
        "enable_sleep_mode": True,
        "enable_lora": True,
        "weight_transfer_config": {"backend": "nccl"},
    },
    "FP8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "speculation": {"speculative_config": {"method": "ngram"}, "spec_tokens": 3},
    "fixed cache": {"enable_extensible_kv_cache": False},
    "own share": {"gpu_memory_utilization": 0.5},
}


@pytest.fixture(scope="module")
def built(qwen):
    cases = {
        name: [{"model": qwen, "engine": {"args": {"dtype": "bfloat16"} | args}}, *SHARES]
        for name, args in ARGS.items()
    }
    cases["training"][0]["engine"]["updatable"] = True
    command = [sys.executable, "-m", "tests.support.h100"]
    done = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ARGS)
def test_an_engine_gets_a_gpu_for_each_rank_and_an_encoder_of_one_rank(built, name):
    engine, tower = built[name]["engine"], built[name]["tower"]
    whole = place(Config(model="m", engine={"args": ARGS[name]}), [Node("a", "a", 32, 4, 4)])
    assert [each.gpus for each in whole.engines] == [engine["ranks"]] * (4 // engine["ranks"])
    assert len({each.beside for each in whole.encoders}) == len(whole.engines)
    assert engine["executor"] == ("mp" if "tensor_parallel_size" in ARGS[name] else "uni")
    assert (tower["ranks"], tower["draft_tokens"], engine["is_eager"]) == (1, None, False)
    assert (tower["dtype"], tower["quantization"]) == (engine["dtype"], engine["quantization"])


def test_the_options_reach_the_engine(built):
    assert built["speculation"]["engine"]["draft_tokens"] == 3
    assert "fp8" in built["FP8"]["engine"]["quantization"]


def test_an_engine_that_trains_sleeps_and_holds_the_whole_tower_on_each_rank(built):
    engine, tower = built["training"]["engine"], built["training"]["tower"]
    assert (engine["sleeps"], engine["tower_split"], tower["sleeps"]) == (True, "data", False)
    assert built["tensor parallel"]["engine"]["tower_split"] == "weights"


def test_an_engine_takes_all_that_is_free_but_for_what_rows_need(built):
    shares = [built[name]["engine"]["share"] for name in ("one GPU", "fixed cache", "own share")]
    assert shares == [1, 0.82, 0.42]
    assert 0.5 < built["one GPU"]["ballast"] / 2**30 < 2.5
