"""The gated-delta layers of hybrid models, such as Qwen3.5.

In place of keys and values, a request has two states in the cache: the last inputs of a short
convolution, and a memory of `[value_heads, value_size, key_size]` that each token updates.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus


def cpu_gdn_attention_core(
    mixed: Tensor, strength: Tensor, decay: Tensor, output: Tensor, layer_name: Any
) -> None:
    """Run one layer on a step's tokens. vLLM's own form of this takes only bfloat16."""
    # The platform imports this module while vLLM's own modules are still being imported.
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

    if (context := get_forward_context()).attn_metadata is None:  # a run that only sizes memory
        return
    layer = context.no_compile_layers[getattr(layer_name, "value", layer_name)]
    step, (windows, memories) = context.attn_metadata[layer.prefix], layer.kv_cache
    windows = windows if is_conv_state_dim_first() else windows.mT

    def run(slot: int, start: int, end: int) -> None:
        if start < end:
            own = slice(start, end)
            tokens = mixed[own], strength[own], decay[own]
            output[own] = advance(layer, *tokens, windows[slot], memories[slot])

    slots, bounds = step.non_spec_state_indices_tensor, step.non_spec_query_start_loc
    for row, (start, end) in enumerate(pairwise(bounds.tolist())):
        if start == end:
            continue
        slot = int(slots[row])
        if row >= step.num_decodes and not step.has_initial_state[row]:
            windows[slot], memories[slot] = 0, 0
        # The prefix cache may want a copy of the states from within this step.
        offset = step.checkpoint.offsets[row] if step.checkpoint else 0
        if offset and (copy := int(step.checkpoint.state_indices[row])) != NULL_BLOCK_ID:
            run(slot, start, start := start + offset)
            windows[copy], memories[copy] = windows[slot], memories[slot]
        run(slot, start, end)


def advance(
    layer: Any, mixed: Tensor, strength: Tensor, decay: Tensor, window: Tensor, memory: Tensor
) -> Tensor:
    """Return the outputs of one request's next tokens, and update its two states in place."""
    history = torch.cat([window.to(mixed.dtype), mixed.T], 1)
    window.copy_(history[:, len(mixed) :])
    taps = layer.conv1d.weight.view(len(history), 1, -1)
    convolved = silu(conv1d(history, taps, layer.conv1d.bias, groups=len(history)))
    queries, keys, values = (each[0].float() for each in layer.rearrange_mixed_qkv(convolved.T))
    group = values.shape[1] // keys.shape[1]
    queries, keys = (_unit(each).repeat_interleave(group, 1) for each in (queries, keys))
    kept = torch.exp(-layer.A_log.float().exp() * softplus(decay.float() + layer.dt_bias))
    written, state, outputs = strength.float().sigmoid(), memory.float(), torch.empty_like(values)
    for token, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        state = state * kept[token, :, None, None]
        error = value[..., None] - state @ key[..., None]
        state = state + written[token, :, None, None] * error * key[:, None]
        outputs[token] = (state @ query[..., None])[..., 0]
    memory.copy_(state)
    return outputs * keys.shape[-1] ** -0.5


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def causal_conv1d_weight_pack(weight: Tensor) -> Tensor:
    """Leave the weight as it is. Only the compiled kernel needs it in another order."""
    return weight


KERNELS = (causal_conv1d_weight_pack,)
