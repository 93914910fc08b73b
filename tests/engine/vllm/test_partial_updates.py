"""Updates that leave weights out, through vLLM's real layerwise reload."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from raypool import RaypoolError
from raypool.engine.vllm.updates import TakesUpdates
from raypool.vllm_compat.names import Method
from tests.support.trained import weights_of
from tests.support.workers import model_runner

pytestmark = pytest.mark.slow


class Worker(TakesUpdates):
    """What vLLM's worker does for `reload_weights`, without its scheduler and its caches."""

    _weight_update_active, device = False, torch.device("cpu")

    def __init__(self, runner):
        self.vllm_config, self.get_model = runner.vllm_config, runner.get_model
        self.model_config = self.vllm_config.model_config
        self.parallel_config = self.vllm_config.parallel_config

    def reload_weights(self, weights):
        with set_current_vllm_config(self.vllm_config):
            reload_weights(self.vllm_config, self.get_model(), weights.items(), None, True)

    def send(self, weights, needs_all=False):
        """Returns the model's parameters afterwards."""
        self.raypool_call(0, needs_all, Method.RELOAD, [weights], {})
        return self.parameters()

    def parameters(self):
        return {name: weight.clone() for name, weight in self.get_model().named_parameters()}


class Repacking(UnquantizedLinearMethod):
    """As a quantized layer's method does, it keeps another form than the checkpoint's."""

    def process_weights_after_loading(self, layer):
        layer.weight.data.neg_()


@pytest.fixture
def worker(qwen):
    return Worker(model_runner(qwen))


def trained(qwen, *words):
    return {n: w + 1 for n, w in weights_of(qwen).items() if any(word in n for word in words)}


def differing(first, second):
    return [name for name in first if not first[name].equal(second[name])]


@pytest.mark.parametrize(
    "words",
    [
        ("q_proj", "v_proj"),
        ("k_proj",),
        ("up_proj",),
        ("qkv.bias", "norm1.bias"),
        ("qkv.weight", "norm1.weight"),
        ("embed_tokens", "layers.1.mlp.gate_proj"),
    ],
)
def test_a_partial_update_gives_the_weights_of_a_whole_one(worker, qwen, words):
    before, part = worker.parameters(), trained(qwen, *words)
    after_part = worker.send(part)
    assert differing(before, after_part)
    assert differing(after_part, worker.send(weights_of(qwen) | part)) == []


def test_a_repacked_layer_refuses_a_part_by_name_and_takes_the_whole(worker, qwen):
    layer = worker.get_model().get_submodule("language_model.model.layers.2.self_attn.qkv_proj")
    layer.base_layer.quant_method = Repacking()
    before = worker.send(weights_of(qwen))

    with pytest.raises(RaypoolError, match=r"layers\.2\.self_attn\.qkv_proj, without .* k_proj"):
        worker.send(trained(qwen, "2.self_attn.q_proj", "2.self_attn.v_proj"))

    assert differing(before, worker.parameters()) == []
    assert len(differing(before, worker.send(trained(qwen, "layers.2.self_attn")))) == 4


@pytest.mark.parametrize("left_out", ["3.self_attn.k_proj", "merger.linear_fc2.bias", "3.mlp.down"])
def test_once_the_weights_were_dropped_an_update_must_have_them_all(worker, qwen, left_out):
    before, weights = worker.parameters(), weights_of(qwen)
    with pytest.raises(RaypoolError, match=f"the update lacks .*{left_out.split('.')[-1]}"):
        worker.send({n: w for n, w in weights.items() if left_out not in n}, needs_all=True)
    assert differing(before, worker.send(weights, needs_all=True)) == []
