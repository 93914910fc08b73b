"""Kernels that assemble a step's inputs from the model runner's per-request state.

`slots[i]` is the row of that state for the batch's i-th request, and `starts[i]:starts[i + 1]` is
its share of the step's tokens. vLLM calls every kernel with positional arguments.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _requests(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    bounds = starts.tolist()
    return zip(slots.tolist(), bounds, bounds[1:], strict=False)


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    lookahead: Tensor,
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    for slot, start, end in _requests(slots, starts):
        remaining = tokens[slot, int(computed[slot]) : int(prefill_lens[slot])]
        if len(remaining):
            input_ids[start:end] = remaining[: end - start]
            upcoming = remaining[end - start :][: len(lookahead)]
            lookahead[:, slot] = 0
            lookahead[: len(upcoming), slot] = upcoming


def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for index, (slot, start, end) in enumerate(_requests(slots, starts)):
        done = int(computed[slot])
        seq_lens[index] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prompt_positions: Tensor,
    deltas: Tensor,
    slots: Tensor,
    starts: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    axes = len(positions)
    for slot, start, end in _requests(slots, starts):
        first = int(computed[slot])
        last = first + end - start
        positions[:, start:end] = torch.arange(first, last) + deltas[slot]
        own = prompt_positions[slot * axes : (slot + 1) * axes]
        in_prompt = own[:, first : min(last, int(prefill_lens[slot]))]
        positions[:, start : start + in_prompt.shape[1]] = in_prompt


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    draft_tokens: Tensor,
    logit_starts: Tensor,
    num_logits: int,
    num_new_sampled: int,
) -> Tensor:
    """Feed each decoding request its last token, and return where the logits are read."""
    if num_logits != len(slots) or num_new_sampled != 1:
        raise NotImplementedError("the reference CPU kernels do not support draft tokens")
    last = starts[1 : len(slots) + 1].long() - 1
    decoding = seq_lens[: len(slots)] > prefill_lens[slots]
    input_ids[last[decoding]] = last_sampled[slots[decoding]].flatten().to(input_ids.dtype)
    return last


def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total_lens: Tensor,
) -> None:
    for index, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[index, : int(num_sampled[index])].tolist():
            tokens[slot, int(total_lens[slot])] = token
            total_lens[slot] += 1
            last_sampled[slot] = token
            if token_counts is not None:
                token_counts[slot, token] += 1
        scheduled = 0 if starts is None else int(starts[index + 1] - starts[index])
        computed[slot] += scheduled - int(num_rejected[index])


def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, slots: Tensor, num_blocks: Tensor, padded_size: int
) -> None:
    output[: len(slots)] = block_table[slots]
    output[len(slots) : padded_size] = 0


def compute_slot_mapping_cpu(
    block_table: Tensor,
    cache_slots: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad_id: int,
) -> None:
    cache_slots.fill_(pad_id)
    if not enabled:
        return
    for slot, start, end in _requests(slots, starts):
        if slot >= 0:
            own = positions[start:end]
            blocks = block_table[slot, own // block_size].long()
            cache_slots[start:end] = blocks * block_size + own % block_size


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """The token that follows each of the step's tokens."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for slot, start, end in _requests(slots, starts):
        own = tokens[slot, int(computed[slot]) + 1 :][: end - start]
        following[start : start + len(own)] = own
    return following


KERNELS = (
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    get_prompt_logprobs_token_ids_cpu,
)
