"""Kernels that turn logits into tokens. `slots[i]` is the request that owns row i of the logits."""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,  # the noise is always float64
) -> Tensor:
    """Sample greedily at temperature 0, or else with noise set by the seed and the position."""
    tokens = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if slot < 0 or not (temperature := float(temperatures[slot])):
            continue
        stream = np.random.default_rng([int(seeds[slot]) % 2**64, int(positions[row]), is_drafting])
        scores = logits[row].double() / (temperature if apply_temperature else 1)
        tokens[row] = (scores + torch.from_numpy(stream.gumbel(size=len(scores)))).argmax()
    return tokens


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_stop_early: Tensor,
    stop_ids: Tensor,
    check_all_masked: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if len(allowed := allowed_ids[slot, : int(num_allowed[slot])].long()):
            kept = row[allowed]
            row.fill_(-torch.inf)
            row[allowed] = kept
        count = int(num_biased[slot])
        row.index_add_(0, biased_ids[slot, :count].long(), biases[slot, :count])
        if position + 1 < min_lens[slot]:
            stops = stop_ids[slot, : int(num_stops[slot])].long()
            kept = row[stops]
            row[stops] = -torch.inf
            # A grammar that has ended leaves nothing but stop tokens.
            if check_all_masked and may_stop_early[slot] and row.isneginf().all():
                row[stops] = kept


KERNELS = (gumbel_sample_cpu, apply_logit_bias_cpu)
