"""A mixture of experts, once vLLM's router has chosen each token's experts and their weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


def prepack_moe_weight(weight: Tensor, packed: Tensor, instruction_set: str) -> None:
    packed.copy_(weight)


def cpu_fused_moe(
    output: Tensor,
    tokens: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    chosen: Tensor,
    is_weighted: bool,
    activation: str,
    instruction_set: str,
) -> None:
    """`up` holds each expert's gate, and then its up-projection. `output` may be `tokens`."""
    if activation not in _GATES:
        raise NotImplementedError(f"the reference CPU kernels have no experts with {activation}")
    total = torch.zeros_like(tokens, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, ranks = torch.nonzero(chosen == expert, as_tuple=True)
        gate, inner = _project(tokens[rows], up, up_bias, expert).chunk(2, -1)
        result = _project(_GATES[activation](gate) * inner, down, down_bias, expert).float()
        total.index_add_(0, rows, result if is_weighted else result * weights[rows, ranks, None])
    output.copy_(total)


def _project(tokens: Tensor, weights: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    return linear(tokens, weights[expert], None if biases is None else biases[expert])


KERNELS = (prepack_moe_weight, cpu_fused_moe)
