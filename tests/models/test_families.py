"""`make test-models`: every family in docs/models.md, against stock vLLM."""

import pytest

from raypool import Pool
from tests.support.checkpoints import FAMILIES, build
from tests.support.prompts import assert_parity
from tests.support.servers import ONE_TILE, SMOLVLM, TILED, stock_vllm, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.models]

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
COMPILED_ON_CPU = {SMOLVLM2, "qwen3_vl", "qwen2_5_vl", "gemma3"}


def compare(config, tmp_path):
    """Returns the encoder's status."""
    with (
        stock_vllm(config["model"], tmp_path, config.get("processor")) as stock,
        Pool(config | {"engine": {"args": {"max_model_len": 2048}}}) as pool,
    ):
        wait_until(lambda: pool.stats()["encoders"][0]["graphs"] != "compiling")
        assert_parity(pool.chat, stock)
        return pool.stats()["encoders"][0]


@pytest.mark.parametrize("family", [*FAMILIES, SMOLVLM2])
def test_the_vllm_backend_equals_stock(family, tmp_path):
    if family == SMOLVLM2:
        encoder = compare({"model": SMOLVLM2, "processor": ONE_TILE}, tmp_path)
    else:
        encoder = compare({"model": build(family, tmp_path)}, tmp_path)
    if family in COMPILED_ON_CPU:
        assert encoder["graph_runs"] > encoder["eager_runs"] == 0, encoder["eager_reason"]
    else:
        assert encoder["graphs"] == "off"


def test_a_custom_tower_on_an_mrope_model_equals_stock(tmp_path):
    encoder = {"backend": "tests.support.backends:QwenTower"}
    assert compare({"model": build("qwen2_5_vl", tmp_path), "encoder": encoder}, tmp_path)[
        "eager_runs"
    ]


def test_the_graphed_transformers_backend_equals_stock_on_tiled_images(tmp_path):
    config = {"model": SMOLVLM, "processor": TILED, "encoder": {"backend": "transformers"}}
    encoder = compare(config | {"router": {"buckets": [256]}}, tmp_path)
    assert encoder["graph_runs"] > encoder["eager_runs"] == 0
