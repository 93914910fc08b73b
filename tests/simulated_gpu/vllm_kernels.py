"""vLLM's compiled kernels in plain PyTorch, as far as the tested models use them.

Each takes the arguments of the kernel that it replaces, as CPU tensors. A model that needs another
gets a finding with its name.
"""

from functools import partial

import torch
from torch.nn import functional

from tests.simulated_gpu import operators


def replace_operators(_library):
    ops = torch.ops._C
    replacements = {
        ops.rms_norm: rms_norm,
        ops.fused_add_rms_norm: fused_add_rms_norm,
        ops.rotary_embedding: rotary_embedding,
        ops.rotary_embedding_out: rotary_embedding_out,
        ops.silu_and_mul: partial(gated, functional.silu),
        ops.gelu_and_mul: partial(gated, functional.gelu),
        ops.gelu_tanh_and_mul: partial(gated, partial(functional.gelu, approximate="tanh")),
        ops.gelu_quick: gelu_quick,
        ops.vocab_parallel_embedding: vocab_parallel_embedding,
        torch.ops._C_cache_ops.reshape_and_cache_flash: reshape_and_cache_flash,
    }
    for operator, compute in replacements.items():
        operators.replace(operator.default, compute)


def rms_norm(out, x, weight, eps):
    normalized = functional.rms_norm(x.double(), x.shape[-1:], eps=eps).to(x.dtype)
    out.copy_(normalized if weight is None else normalized * weight)


def fused_add_rms_norm(x, residual, weight, eps):
    residual += x
    rms_norm(x, residual, weight, eps)


def gated(activation, out, x):
    gate, values = x.chunk(2, -1)
    out.copy_(activation(gate) * values)


def gelu_quick(out, x):
    out.copy_(x * torch.sigmoid(1.702 * x.float()))


def vocab_parallel_embedding(out, ids, weight, first_id, end_id, *_):
    is_on_this_rank = (ids >= first_id) & (ids < end_id)
    rows = weight[(ids.long() - first_id).clamp(0, len(weight) - 1)]
    out.copy_(rows * is_on_this_rank[..., None])


def reshape_and_cache_flash(keys, values, key_cache, value_cache, slots, *_):
    tokens = (slots >= 0).nonzero()[:, 0]  # padding has no slot
    block_size = key_cache.shape[1]
    places = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[places] = keys[tokens]
    value_cache[places] = values[tokens]


def rotary_embedding(positions, queries, keys, head_size, table, is_neox, *_):
    cos, sin = table[positions.flatten()][:, None].chunk(2, -1)
    for tensor in (queries, keys):
        if tensor is not None:
            _rotate(tensor.view(len(cos), -1, head_size), cos, sin, is_neox)


def rotary_embedding_out(positions, queries, keys, queries_out, keys_out, *settings):
    queries_out.copy_(queries)
    if keys is not None:
        keys_out.copy_(keys)
    rotary_embedding(positions, queries_out, keys_out, *settings)


def _rotate(x, cos, sin, is_neox):
    """In place. A pair is a number from each half of a head, or else two neighbours."""
    rotated = x[..., : 2 * cos.shape[-1]]
    first, second = rotated.chunk(2, -1) if is_neox else (rotated[..., ::2], rotated[..., 1::2])
    a, b = first.double(), second.double()
    first.copy_(a * cos - b * sin)
    second.copy_(b * cos + a * sin)


# Triton kernels that run once for each patch of an image, which would take the interpreter minutes.
# Each returns the tensor that it writes.


def _rotary_kernel(out, x, cos, sin, *sizes_and_switches, **_):
    is_interleaved, tokens = sizes_and_switches[16], x.shape[1]
    _rotate(out.copy_(x), cos[:tokens, None], sin[:tokens, None], not is_interleaved)
    return out


def _vision_2d_rope_kernel(x, cos, sin, out, *_, **__):
    """Gemma 4 rotates half of each head by a patch's row, and half by its column."""
    halves = (tensor.chunk(2, -1) for tensor in (out.copy_(x), cos[:, :, None], sin[:, :, None]))
    for half, own_cos, own_sin in zip(*halves, strict=True):
        _rotate(half, own_cos.chunk(2, -1)[0], own_sin.chunk(2, -1)[0], is_neox=True)
    return out


def _fused_mm_input_norm_kernel(pixels, out, weight, bias, *_, **__):
    return out.copy_(pixels.float() * weight.view(-1, 1) + bias.view(-1, 1))


def _bilinear_pos_embed_kernel(table, out, height, width, _, __, side, merge_size, *___, **____):
    from vllm.model_executor.models.qwen3_vl import pos_embed_interpolate_native

    grid = len(out) // (height * width), height, width
    wide = pos_embed_interpolate_native(table.float(), *grid, side, merge_size, torch.float32)
    return out.copy_(wide)


FAST_TRITON_KERNELS = {
    "rotary_kernel": _rotary_kernel,
    "_vision_2d_rope_kernel": _vision_2d_rope_kernel,
    "_fused_mm_input_norm_kernel": _fused_mm_input_norm_kernel,
    "_bilinear_pos_embed_kernel": _bilinear_pos_embed_kernel,
}
