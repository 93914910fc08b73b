"""The gated-delta and mixture-of-experts layers of the reference kernels, against transformers."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as theirs

from raypool.vllm_compat.cpu import experts, gated_delta
from tests.support.checkpoints import EXPERTS, HYBRID, TEXT, build
from tests.support.oracle import assert_equals_transformers
from tests.support.prompts import conversations, picture
from tests.support.servers import stock_vllm

CONFIG = theirs.Qwen3_5MoeTextConfig(**TEXT | HYBRID | EXPERTS)


def randomized(module):
    torch.manual_seed(0)
    for weight in module.requires_grad_(False).parameters():
        weight.normal_(std=0.2)
    return module


def test_experts_equal_transformers():
    layer, tokens = randomized(theirs.Qwen3_5MoeExperts(CONFIG)), torch.randn(9, 128)
    weights, chosen = torch.randn(9, 4).softmax(-1).topk(2)
    expected = layer(tokens, chosen, weights)
    experts.cpu_fused_moe(
        *(tokens, tokens, layer.gate_up_proj, layer.down_proj, None, None),
        *(weights, chosen.int(), False, "silu", "vec"),
    )
    torch.testing.assert_close(tokens, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_conv_state_dim_first", [False, True])
def test_gated_delta_steps_equal_transformers_and_resume_from_a_checkpoint(
    monkeypatch, is_conv_state_dim_first
):
    def step(*chunks, decodes=0, checkpoint=None):
        """Each chunk is a slot of the cache, and the start and end of its tokens."""
        own = torch.cat([tokens[start:end] for _, start, end in chunks])
        lengths = torch.tensor([0, *(end - start for _, start, end in chunks)])
        context.attn_metadata["layer"] = SimpleNamespace(
            non_spec_state_indices_tensor=torch.tensor([slot for slot, *_ in chunks]),
            non_spec_query_start_loc=lengths.cumsum(0),
            has_initial_state=[start > 0 for _, start, _ in chunks],
            num_decodes=decodes,
            checkpoint=checkpoint,
        )
        projected = (each(own) for each in (net.in_proj_qkv, net.in_proj_b, net.in_proj_a))
        gated_delta.cpu_gdn_attention_core(
            *projected, core := torch.empty(len(own), 2, 32), "layer"
        )
        answer = net.out_proj(net.norm(core, net.in_proj_z(own).view_as(core)).flatten(1))
        wanted = torch.cat([expected[start:end] for _, start, end in chunks])
        torch.testing.assert_close(answer, wanted, atol=1e-4, rtol=1e-4)

    def split(mixed):
        return [each.view(1, len(mixed), -1, 32) for each in mixed.split([32, 32, 64], -1)]

    net, tokens = randomized(theirs.Qwen3_5MoeGatedDeltaNet(CONFIG, 0)), torch.randn(100, 128)
    expected = net(tokens[None])[0]
    windows = torch.full((4, 128, 3) if is_conv_state_dim_first else (4, 3, 128), torch.nan)
    layer = SimpleNamespace(
        **{name: getattr(net, name) for name in ("conv1d", "A_log", "dt_bias")},
        prefix="layer",
        rearrange_mixed_qkv=split,
        kv_cache=(windows, torch.full((4, 2, 32, 32), torch.nan)),
    )
    context = SimpleNamespace(attn_metadata={}, no_compile_layers={"layer": layer})
    monkeypatch.setattr("vllm.forward_context.get_forward_context", lambda: context)
    monkeypatch.setattr(
        "vllm.model_executor.layers.mamba.mamba_utils.is_conv_state_dim_first",
        lambda: is_conv_state_dim_first,
    )

    step((1, 0, 2))
    checkpoint = SimpleNamespace(offsets=[0, 64], state_indices=[0, 3])
    step((1, 2, 3), (2, 0, 90), decodes=1, checkpoint=checkpoint)
    step((2, 90, 91), (1, 3, 100), (3, 64, 100), decodes=1)


@pytest.mark.slow
@pytest.mark.extended
def test_a_hybrid_mixture_of_experts_on_the_kernels_equals_transformers(tmp_path):
    with stock_vllm(model := build("qwen3_5_moe", tmp_path), tmp_path) as stock:
        for case in ("no image", "two images"):
            assert_equals_transformers(model, stock, conversations(picture(1), picture(2))[case])
