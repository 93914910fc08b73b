"""A tiny Qwen3-VL, with M-RoPE and deepstack, on two cramped engines.

`vllm serve` and `raypool serve` get the same flags, and a `Pool` attaches to the latter.
"""

import json
import os

import httpx
import pytest
import ray

from raypool import Pool
from raypool.runtime.private import start_embedded
from raypool.supervisor import cluster
from tests.support.checkpoints import QWEN_TEMPLATE
from tests.support.servers import AUTHORIZED, KEY, raypool_serve, stock_vllm

CHUNK = 48
OTHER_KEY = "another-secret"
SWITCHES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
ON_BLUE = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 255]}}}
TEMPLATE = (
    "{% if tools %}Tools:{% for t in tools %} {{ t.function.name }}{% endfor %}\n{% endif %}"
    "{{ greeting }}" + QWEN_TEMPLATE
)
FLAGS = [
    *("--served-model-name", "tiny", "alias", "--max_model_len", "256"),
    *("--api-key", KEY, OTHER_KEY, "--enable-log-requests", "--enable-server-load-tracking"),
    *("--media-io-kwargs", json.dumps(ON_BLUE["media_io_kwargs"])),
    *("--chat-template", "template.jinja", "--trust-request-chat-template"),
    *("--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser", "qwen3"),
    *("--limit-mm-per-prompt.image", "4", "--enable-scale-out", "--enable-request-id-headers"),
    *("--allowed-origins", '["http://app.test"]', "--enable-prompt-tokens-details"),
    *("--enable-tokenizer-info-endpoint", "--mm-processor-cache-gb", "1"),
    "--enable-prompt-token-ids",
]


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    (folder / "template.jinja").write_text(TEMPLATE)
    (folder / "allowed").mkdir()
    return folder


@pytest.fixture(scope="package")
def stock_qwen(qwen, folder):
    with stock_vllm(qwen, folder, flags=FLAGS, env=SWITCHES) as server:
        yield server


@pytest.fixture(scope="package")
def server(qwen, folder, stock_qwen, graphs_if_needed):
    args = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 8}
    args |= {"block_size": 32, "num_gpu_blocks_override": 12}
    config = {
        "model": qwen,
        # Only the test of the compiled tower needs two, and `make test` is short of memory.
        "encoder": {"replicas": 1 if graphs_if_needed == "off" else 2, "graphs": graphs_if_needed},
        "engine": {"args": args},
        "router": {"max_wait_ms": 200},  # this tower is too fast for batches to form without
        "media": {"max_images": 6, "max_image_pixels": 20_000_000, "allow_private_hosts": True},
        "server": {"max_body_size": "8MiB"},
    }
    start_embedded(include_dashboard=False)
    address = ray.get_runtime_context().gcs_address
    flags = [*FLAGS, "-dp", "2", "--allowed-local-media-path", "allowed", "--address", address]
    flags += ["--trust-request-mm-kwargs"]
    try:
        with raypool_serve(config, folder, env=os.environ | SWITCHES, flags=flags) as server:
            yield server
    finally:
        ray.shutdown()


@pytest.fixture(autouse=True)
def encode_on(server):
    """Sets `router.encode_on` in the running router. A test begins with the encoders."""

    def encode_on(side):
        def change(actor):
            actor._router._sides._side = side

        router = ray.get(cluster.find("default").snapshot.remote()).roster.router
        ray.get(router.__ray_call__.remote(change))

    encode_on("encoders")
    return encode_on


@pytest.fixture(scope="package")
def pool(server):
    with Pool.attach() as pool:
        yield pool


@pytest.fixture
async def connect(server, monkeypatch):
    """A pool's routes in this process, on the test's event loop."""
    from raypool.frontend.frontend import Frontend
    from raypool.frontend.http.app import build_routes

    async def connect(name="default"):
        frontends.append(await Frontend.connect(cluster.find(name)))
        transport = httpx.ASGITransport(build_routes(frontends[-1]))
        return httpx.AsyncClient(transport=transport, base_url="http://pool", headers=AUTHORIZED)

    for name, value in SWITCHES.items():
        monkeypatch.setenv(name, value)
    frontends = []
    yield connect
    for frontend in frontends:
        await frontend.close()
