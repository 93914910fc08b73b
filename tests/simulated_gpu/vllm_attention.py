"""FlashAttention in plain PyTorch. It is as strict about its arguments as the real kernel needs."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.simulated_gpu import launch
from tests.simulated_gpu.launch import Kernel, on_host, tensors_in

# The real kernel's options that would change its result, and that this one lacks.
_MISSING = ("alibi_slopes", "mask_mod", "q_v", "return_softmax_lse", "s_aux", "softcap")


def replace_flash_attention(interface):
    interface.flash_attn_varlen_func = flash_attn_varlen_func
    interface.get_scheduler_metadata = get_scheduler_metadata


def get_scheduler_metadata(*_, cache_seqlens, **__):
    return cache_seqlens.new_zeros(1)


@launch.below_torch
def flash_attn_varlen_func(
    q,
    k,
    v,
    max_seqlen_q,
    cu_seqlens_q,
    max_seqlen_k,
    cu_seqlens_k=None,
    seqused_k=None,
    softmax_scale=None,
    causal=False,
    window_size=None,
    block_table=None,
    out=None,
    **options,
):
    assert q.dtype in (torch.bfloat16, torch.float16), "FlashAttention takes only 16-bit types"
    for name in _MISSING:
        if isinstance(options.get(name), torch.Tensor) or options.get(name):
            launch.report_missing(f"FlashAttention with {name}")
    out = torch.empty_like(q) if out is None else out
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table
    assert all(tensor.is_cuda for tensor in tensors_in(inputs))
    queries, keys, values, query_starts, key_starts, key_counts, blocks = on_host(inputs)
    results, longest = on_host(out), int(max_seqlen_q)

    def of_sequence(cache, index):
        if blocks is None:
            return cache[key_starts[index] : key_starts[index + 1]]
        used = -(-int(key_counts[index]) // cache.shape[1])
        return cache[blocks[index, :used].long()].flatten(0, 1)[: key_counts[index]]

    def compute():
        if launch.is_too_large([queries, keys]):
            return
        for index, (start, end) in enumerate(pairwise(query_starts.tolist())):
            # A graph keeps the value that it was captured with. The real kernel would skip rows.
            assert end - start <= longest, f"{end - start} queries exceed max_seqlen_q={longest}"
            if start < end:
                own = queries[start:end], of_sequence(keys, index), of_sequence(values, index)
                results[start:end] = _attend(*own, softmax_scale, causal, window_size)

    Kernel.of("flash_attn", tensors_in(inputs), [out], compute).launch()
    return out


def _attend(queries, keys, values, scale, is_causal, window):
    """Of one sequence, whose queries are its last tokens. Each is `[tokens, heads, size]`."""
    if not len(keys):
        return 0
    back, ahead = window or (-1, -1)
    ahead = 0 if is_causal else ahead
    is_visible = None
    if back >= 0 or ahead >= 0:
        positions = torch.arange(len(keys) - len(queries), len(keys), device=launch.CPU)
        distance = positions[:, None] - torch.arange(len(keys), device=launch.CPU)
        is_visible = ((back < 0) | (distance <= back)) & ((ahead < 0) | (-distance <= ahead))
    by_head = (tensor.double().transpose(0, 1)[None] for tensor in (queries, keys, values))
    attended = scaled_dot_product_attention(*by_head, is_visible, scale=scale, enable_gqa=True)
    return attended[0].transpose(0, 1)
