"""Paged attention. A cache is `[blocks, kv_heads, block_size, head_size]`."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def get_scheduler_metadata(*_: object) -> None:
    """Do nothing. Only the compiled kernel needs a plan for dividing work among threads."""


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_slots: Tensor,
    *_quantization: object,  # the platform refuses a quantized cache
) -> None:
    (real,) = torch.nonzero(cache_slots >= 0, as_tuple=True)
    block_size = key_cache.shape[2]
    blocks, offsets = cache_slots[real] // block_size, cache_slots[real] % block_size
    key_cache[blocks, :, offsets] = key[real]
    value_cache[blocks, :, offsets] = value[real]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    plan: None,
    sinks: Tensor | None,
    causal_per_request: Tensor | None,
    *_quantization: object,
) -> None:
    if alibi_slopes is not None or sinks is not None:
        raise NotImplementedError("the reference CPU kernels support neither ALiBi nor sinks")
    bounds, block_size = starts.tolist(), key_cache.shape[2]
    for index, (start, end, length) in enumerate(
        zip(bounds, bounds[1:], seq_lens.tolist(), strict=False)
    ):
        if start == end:
            continue
        blocks = block_table[index, : -(-length // block_size)].tolist()
        keys, values = _gather(key_cache, blocks, length), _gather(value_cache, blocks, length)
        is_causal = causal if causal_per_request is None else bool(causal_per_request[index])
        queries = query[start:end].flip(0).transpose(0, 1)
        mask = _mask(end - start, length, is_causal, window, query.dtype)
        attended = _attend(queries, keys, values, mask, scale, softcap)
        output[start:end] = attended.transpose(0, 1).flip(0)


def _gather(cache: Tensor, blocks: list[int], length: int) -> Tensor:
    """One request's entries, as `[kv_heads, length, head_size]`. One block is read in place."""
    parts = [cache[block] for block in blocks]
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0])[:, :length]


def _mask(
    num_queries: int, length: int, causal: bool, window: int, dtype: torch.dtype
) -> Tensor | None:
    """Return the mask to add to the scores, last query first, or `None` if nothing is masked.

    In that order each row is the row above it, shifted by one. So all rows are views of one vector,
    whereas a full matrix would take gigabytes in a long context.
    """
    if num_queries == 1 and not 0 < window < length:
        return None
    distance = torch.arange(length - 1, -num_queries, -1)
    visible = distance.abs() < (window if window > 0 else length)
    if causal:
        visible &= distance >= 0
    return torch.where(visible, 0.0, -torch.inf).to(dtype).unfold(0, length, 1)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, softcap: float
) -> Tensor:
    if not softcap:
        return scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )[0]
    group = len(queries) // len(keys)
    scores = queries @ keys.repeat_interleave(group, 0).mT * scale
    scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores += mask
    return scores.softmax(-1) @ values.repeat_interleave(group, 0)


KERNELS = (get_scheduler_metadata, cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache)
