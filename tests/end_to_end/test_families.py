"""Every family in docs/models.md, against stock vLLM."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from raypool import BadRequestError, Pool, embeddings_to_uri
from tests.support.checkpoints import FAMILIES, build, tokenizer_with
from tests.support.prompts import (
    GREEDY,
    assert_parity,
    assert_samples_equal,
    outcome,
    picture,
    user,
)
from tests.support.servers import ONE_TILE, SMOLVLM, SMOLVLM2, TILED, stock_vllm, wait_until
from tests.support.tiles import assert_tiles_are_reused

pytestmark = [pytest.mark.slow, pytest.mark.extended]

COMPILED_ON_CPU = {
    SMOLVLM2,
    "qwen2_5_vl",
    "gemma3",
    "glm4v",
    *(name for name in FAMILIES if "qwen3" in name),
}


def compare(config, tmp_path):
    """Returns the encoder's status."""
    with stock_vllm(config["model"], tmp_path, config.get("processor")) as stock:
        router = config.get("router", {}) | {"encode_on": "encoders"}
        with Pool(config | {"router": router, "engine": {"args": {"max_model_len": 2048}}}) as pool:
            wait_until(lambda: pool.stats()["encoders"][0]["graphs"] != "compiling")
            assert_parity(pool.chat, stock)
            encoder = pool.stats()["encoders"][0]
        if "encoder" not in config:
            compare_when_cramped(config, stock)
    return encoder


def compare_when_cramped(config, stock):
    """Without a prefix cache, in chunks, and with room for two of three samples' prompts."""
    messages = [user(picture(1, (416, 160)), "and", picture(2, (128, 352)), "Compare.")]
    params = GREEDY | {"max_tokens": 64}
    length = len(outcome(expected := stock.chat(messages, **params))[0])
    args = {"enable_prefix_caching": False, "max_num_batched_tokens": 48, "max_num_seqs": 4}
    text = AutoConfig.from_pretrained(config["model"]).get_text_config()
    states = getattr(text, "layer_types", []).count("linear_attention")  # each takes one block
    args |= {"max_model_len": length + 64, "disable_hybrid_kv_cache_manager": not states}
    args |= {"block_size": 32, "num_gpu_blocks_override": 2 * (-(-length // 32) + states) + 2}
    with Pool(config | {"encoder": {"graphs": "off"}, "engine": {"args": args}}) as pool:
        answer = pool.chat(messages, **params | {"n": 3, "temperature": 1, "top_k": 1})
        assert length > 48 and pool.stats()["engines"][0]["preemptions"]
    assert_samples_equal(answer, expected, 3)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_omni", SMOLVLM2])
def test_the_vllm_backend_equals_stock(family, tmp_path):
    if family == SMOLVLM2:
        encoder = compare({"model": SMOLVLM2, "processor": ONE_TILE}, tmp_path)
    else:
        encoder = compare({"model": build(family, tmp_path)}, tmp_path)
    if family in COMPILED_ON_CPU:
        assert encoder["graph_runs"] > encoder["eager_runs"] == 0, encoder["eager_reason"]
    else:
        assert encoder["graphs"] == "off"


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_other_text_models_take_rows_and_survive_a_token_beyond_their_table(family, tmp_path):
    tokenizer, _, sizes = tokenizer_with()
    tokenizer.add_tokens(["<beyond>"])
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    for component in (model, tokenizer):
        component.save_pretrained(folder := tmp_path / family)
    # Through the module, not its weight: Gemma scales its embeddings.
    rows = model.get_input_embeddings()(torch.tensor(tokenizer.encode(" a red apple")))
    part = {"type": "image_embeds", "image_embeds": embeddings_to_uri(rows)}

    config = {"model": str(folder), "encoder": {"backend": "embeddings"}}
    with stock_vllm(folder, tmp_path) as stock, Pool(config) as pool:
        with pytest.raises(BadRequestError, match="out of vocabulary"):
            pool.chat([user("<beyond>")])
        _, tokens, logprobs = outcome(pool.chat([user("Describe", part)], **GREEDY))
        _, typed, typed_logprobs = outcome(stock.chat([user("Describe a red apple")], **GREEDY))
    assert (tokens, logprobs) == (typed, pytest.approx(typed_logprobs, abs=1e-3))


def test_a_custom_tower_on_an_mrope_model_equals_stock(tmp_path):
    encoder = {"backend": "tests.support.backends:QwenTower"}
    assert compare({"model": build("qwen2_5_vl", tmp_path), "encoder": encoder}, tmp_path)[
        "eager_runs"
    ]


def test_the_graphed_transformers_backend_equals_stock_on_tiled_images(tmp_path):
    config = {"model": SMOLVLM, "processor": TILED, "encoder": {"backend": "transformers"}}
    encoder = compare(config | {"router": {"buckets": [256]}}, tmp_path)
    assert encoder["graph_runs"] > encoder["eager_runs"] == 0


def test_an_engines_own_tower_encodes_a_tiled_image_whole_and_equals_stock(tmp_path):
    config = {"model": build("internvl", tmp_path), "router": {"encode_on": "engines"}}
    with stock_vllm(config["model"], tmp_path) as stock, Pool(config) as pool:
        assert_parity(pool.chat, stock)
        stats = pool.stats()
    assert stats["router"]["images_encoded_in_engines"] == stats["images_encoded"] > 0


def test_internvl_reuses_tiles_and_spreads_them_over_encoders(tmp_path):
    config = {"model": build("internvl", tmp_path), "encoder": {"replicas": 2}}
    with stock_vllm(config["model"], tmp_path) as stock, Pool(config) as pool:
        pool.encode(file := picture(1, (224, 112)))
        assert [encoder["eager_runs"] for encoder in pool.stats()["encoders"]] == [1, 1]
        assert_tiles_are_reused(
            pool.chat,
            lambda messages: stock.chat(messages, **GREEDY),
            lambda: pool.stats()["router"]["rows_encoded"],
            file,
            16,
        )
