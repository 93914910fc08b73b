"""Servers on simulated GPUs. Each has a machine of its own, whose findings fail its tests."""

import json
from contextlib import contextmanager

import pytest
import torch

from tests.simulated_gpu.machine import Machine
from tests.support.checkpoints import build, byte_tokenizer
from tests.support.servers import BIN, Server, raypool_serve

# vLLM's kernel for M-RoPE runs once for each token, which takes Triton's interpreter seconds.
COMPILATION = "--compilation-config=" + json.dumps(
    {"custom_ops": ["all", "-rotary_embedding"], "cudagraph_mode": "FULL_DECODE_ONLY"}
)
FLAGS = [
    *("--dtype=bfloat16", "--max-model-len=288", "--max-num-seqs=4", "--trust-request-mm-kwargs"),
    *("--max-num-batched-tokens=128", COMPILATION),
]
BUCKETS = [16, 64, 128]


def tiny(family, folder):
    return build(family, folder, byte_tokenizer(folder / "bytes"), torch.bfloat16)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny("qwen3_vl", tmp_path_factory.mktemp("models"))


@contextmanager
def stock_on(machine, model, *flags):
    """Its tower and its language model run eagerly. It starts beside whatever starts next."""
    command = [BIN / "vllm", "serve", model, *FLAGS, "--enforce-eager", *flags]
    machine.runs_stock = True
    with machine.checked(), Server(command, machine.folder, machine.env) as server:
        yield server


@contextmanager
def pool_on(machine, config, *flags, env=None, encode_on="encoders"):
    config = {
        "router": {"buckets": BUCKETS, "encode_on": encode_on},
        "preprocessor": {"replicas": 1},
    } | config
    options = {"env": machine.env | (env or {}), "flags": [*FLAGS, *flags]}
    with machine.checked(), raypool_serve(config, machine.folder, **options) as server:
        yield server


@pytest.fixture(scope="module")
def new_machine(tmp_path_factory):
    return lambda **settings: Machine(tmp_path_factory.mktemp("machine"), **settings)
