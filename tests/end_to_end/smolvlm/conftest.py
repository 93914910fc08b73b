"""`raypool serve` on SmolVLM: installed from a wheel, on tiled images, with a cramped engine."""

import subprocess

import openai
import pytest

from tests.support.prompts import (
    GREEDY,
    picture,
    user,
)
from tests.support.servers import BIN, ROOT, SMOLVLM, TILED, installed_raypool, wait_until

WIDE = (480, 200)  # two tiles and a thumbnail, with separator tokens between them
TILES = [user(picture(1, WIDE), "What is this?")]
CHUNK = 96


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    subprocess.run([BIN / "uv", "build", "-q", "--wheel", "-o", folder, ROOT], check=True)
    args = {
        "max_model_len": 384,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 8,
        "block_size": 32,
        "num_gpu_blocks_override": 15,
        "kv_cache_memory_bytes": "256M",
        "enable_prefix_caching": False,
    }
    config = {"model": SMOLVLM, "processor": TILED, "engine": {"args": args}}
    with installed_raypool(next(folder.glob("*.whl")), config, folder) as server:
        wait_until(lambda: server.stats()["encoders"][0]["graphs"] != "compiling")
        yield server


@pytest.fixture(scope="package")
def stock(stock_smolvlm):
    return lambda messages, **params: stock_smolvlm.remembered(
        messages, **GREEDY | params, mm_processor_kwargs=TILED
    )


@pytest.fixture(scope="package")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
