"""`raypool serve` on SmolVLM: installed from a wheel, on tiled images, with a cramped engine.

It embeds Ray, and a `Pool` attaches to it.
"""

import subprocess

import openai
import pytest

from raypool import Pool
from tests.support.prompts import (
    GREEDY,
    picture,
    user,
)
from tests.support.released import FORMAT_1, FORMAT_2
from tests.support.servers import (
    BIN,
    ROOT,
    SMOLVLM,
    SMOLVLM_REVISION,
    TILED,
    installed_raypool,
    one_of_the_largest,
)

WIDE = (480, 200)  # two tiles and a thumbnail, with separator tokens between them
TILES = [user(picture(1, WIDE), "What is this?")]
CHUNK = 96


@pytest.fixture(scope="package")
def server(graphs_if_needed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    subprocess.run([BIN / "uv", "build", "-q", "--wheel", "-o", folder, ROOT], check=True)
    args = {
        "revision": SMOLVLM_REVISION,
        "max_model_len": 384,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 8,
        "block_size": 32,
        "num_gpu_blocks_override": 15,
        "kv_cache_memory_bytes": "256M",
        "enable_prefix_caching": False,
        "trust_request_mm_kwargs": True,
    }
    config = {"model": SMOLVLM, "processor": TILED, "engine": {"args": args}}
    config["cache"] = {"preload": [str(each / "embed") for each in (FORMAT_1, FORMAT_2)]}
    config["encoder"] = {"graphs": graphs_if_needed}
    wheel = next(folder.glob("*.whl"))
    with one_of_the_largest(tmp_path_factory), installed_raypool(wheel, config, folder) as server:
        yield server


@pytest.fixture(autouse=True)
def serving(server):
    """A test may stop the server. The next one starts it again."""
    server.revive()


@pytest.fixture(scope="module")
def pool(server):
    server.revive()
    (gcs,) = (process for process in server.descendants() if process.name() == "gcs_server")
    port = min(c.laddr.port for c in gcs.net_connections() if c.status == "LISTEN")
    with Pool.attach(address=f"127.0.0.1:{port}") as pool:
        yield pool


@pytest.fixture(scope="package")
def stock(stock_smolvlm):
    return lambda messages, **params: stock_smolvlm.remembered(
        messages, **GREEDY | params, mm_processor_kwargs=TILED
    )


@pytest.fixture(scope="package")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
