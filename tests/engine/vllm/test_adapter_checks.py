"""An adapter is applied whole or refused by a layer's name. vLLM's real LoRA manager loads it."""

import json
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

from raypool import Config, ConfigError
from raypool.encoders.registry import resolve
from raypool.engine.vllm.adapter_checks import RankReport, first_fault, load_adapter
from raypool.engine.vllm.config import pool_engine_config
from raypool.protocol.engine import Neighbours
from raypool.protocol.training import Adapter
from tests.support.trained import weights_of
from tests.support.workers import model_runner

pytestmark = pytest.mark.slow

FIRST = "model.language_model.layers.0"
QUERY, OUTPUT = f"{FIRST}.self_attn.q_proj", f"{FIRST}.self_attn.o_proj"
TOWER = "model.visual.blocks.0.attn.proj"
_ids = count(1)


@pytest.fixture(scope="module")
def runner(qwen):
    return model_runner(qwen)


def layer(name, outputs=128, inputs=128, value=0.1, rank=4):
    return {
        f"base_model.model.{name}.lora_A.weight": torch.full((rank, inputs), 0.1),
        f"base_model.model.{name}.lora_B.weight": torch.full((outputs, rank), float(value)),
    }


def load(runner, folder, tensors):
    """Returns the fault, or else how many numbers of the adapter's B matrices the model has."""
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    report = load_adapter(runner, Adapter("tested", str(folder), id=next(_ids)))
    modules = runner.get_model().lora_manager.modules.values()
    applied = sum(int(b.count_nonzero()) for module in modules for b in module.lora_b_stacked)
    return first_fault([report]) or applied


@pytest.mark.parametrize("prefix", ["model.language_model.", "model."], ids=["whole", "text only"])
def test_an_adapter_of_every_linear_layer_is_applied_whole(runner, qwen, tmp_path, prefix):
    tensors, expected = {}, 0
    for name, weight in weights_of(qwen).items():
        if "language_model.layers" in name and weight.ndim == 2:
            name = name.removesuffix(".weight").replace("model.language_model.", prefix)
            tensors |= layer(name, *weight.shape)
            expected += 4 * len(weight)
    assert load(runner, tmp_path, tensors) == expected > 0


def test_layers_that_are_still_zero_need_not_match(runner, tmp_path):
    untrained = layer(TOWER, value=0) | layer("elsewhere.q_proj", value=0)
    assert load(runner, tmp_path, layer(QUERY) | untrained) == 4 * 128


@pytest.mark.parametrize("beside", [{}, layer(OUTPUT)], ids=["alone", "beside a good layer"])
@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (layer("language_model.layers.0.self_attn.q_proj"), "layers.0.self_attn.q_proj, which"),
        (layer(f"_orig_mod.{QUERY}"), "self_attn.q_proj, which vLLM would ignore"),
        (layer(f"_orig_mod.{TOWER}"), "blocks.0.attn.proj, which vLLM would ignore"),
        (layer(QUERY.replace(".0.", ".40.")), "layers.40.self_attn.q_proj, which"),
        (layer(f"{FIRST}.mlp.no_such_proj"), "no_such_proj"),
        (layer(TOWER), "it changes visual.blocks.0.attn.proj"),
        (layer(TOWER), "Start the pool with --enable-tower-connector-lora, or merge it"),
        (layer(QUERY, inputs=64), "q_proj has matrices of [128, 4] and [4, 64]"),
        (layer(QUERY, outputs=64), "q_proj has matrices of [64, 4] and [4, 128]"),
        (layer(f"{FIRST}.self_attn.k_proj"), "the shape [64, 128]"),
        (layer(f"{FIRST}.mlp.down_proj"), "the shape [128, 256]"),
        (layer(QUERY, value="nan"), "q_proj has values that are not finite"),
        (dict([*layer(QUERY).items()][:1]), "q_proj has no lora_B"),
        (layer(QUERY, rank=64), "must match the size"),
    ],
)
def test_an_adapter_that_would_not_be_applied_whole_is_refused(
    runner, tmp_path, tensors, words, beside
):
    assert words in load(runner, tmp_path, tensors | beside)


def test_an_untrained_or_empty_adapter_that_matches_nothing_is_refused(runner, tmp_path):
    assert "elsewhere.q_proj" in load(runner, tmp_path, layer("elsewhere.q_proj", value=0))
    assert load(runner, tmp_path, {}) == "it has no weights"


def test_a_layer_outside_the_target_modules_is_refused(qwen, tmp_path):
    runner = model_runner(qwen, lora_target_modules=["qkv_proj"])
    assert "self_attn.o_proj, which" in load(runner, tmp_path, layer(QUERY) | layer(OUTPUT))
    assert load(runner, tmp_path, layer(QUERY)) == 4 * 128


def test_under_the_towers_flag_the_report_tells_whether_the_tower_changes(qwen, tmp_path):
    runner = model_runner(qwen, adapts_tower=True)
    connector = layer("model.visual.merger.linear_fc2", inputs=512)
    for tensors, applied, changes_tower in (
        (layer(TOWER), 4 * 128, True),
        (connector, 4 * 128, True),
        (layer(QUERY) | layer(TOWER), 2 * 4 * 128, True),
        (layer(QUERY) | layer(TOWER, value=0), 4 * 128, False),
        (layer(QUERY), 4 * 128, False),
    ):
        assert load(runner, tmp_path, tensors) == applied
        report = load_adapter(runner, Adapter("tested", str(tmp_path), id=next(_ids)))
        assert report["changes_tower"] == changes_tower
    assert "blocks.9.attn.proj, which" in load(runner, tmp_path, layer(TOWER.replace("0", "9")))
    assert "the shape [128, 128]" in load(runner, tmp_path, layer(TOWER, inputs=64))


def test_vllms_cpu_runner_is_refused_the_towers_flag_by_name(qwen):
    config = Config(model=qwen, engine={"args": {"enable_tower_connector_lora": True}})
    with pytest.raises(ConfigError, match="enable_tower_connector_lora: it needs a GPU"):
        pool_engine_config(resolve(config), Neighbours())


def test_a_layer_needs_only_one_rank_of_a_pipeline():
    def rank(matched, *unmatched):
        others = dict.fromkeys(unmatched, True)
        return RankReport(fault=None, matched=[matched], unmatched=others, example=matched)

    assert first_fault([rank("first", "last"), rank("last", "first")]) is None
    assert "for odd," in first_fault([rank("first", "last", "odd"), rank("last", "first", "odd")])


def test_saved_embeddings_must_be_the_models_own(runner, qwen, tmp_path):
    name = "model.language_model.embed_tokens"
    own, saved = weights_of(qwen)[f"{name}.weight"], f"base_model.model.{name}.base_layer.weight"
    assert load(runner, tmp_path, layer(QUERY) | {saved: own.bfloat16()}) == 128 * 4
    own[7] += 1
    assert f"{saved} differs" in load(runner, tmp_path, layer(QUERY) | {saved: own})
