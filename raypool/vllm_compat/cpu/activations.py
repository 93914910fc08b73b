"""Activation kernels, which vLLM looks up as it builds a layer, even one that runs natively."""

import torch
from torch import Tensor


def gelu_quick(out: Tensor, x: Tensor) -> None:
    torch.mul(x, torch.sigmoid(1.702 * x), out=out)


def gelu_new(out: Tensor, x: Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(x, approximate="tanh"))


def gelu_fast(out: Tensor, x: Tensor) -> None:
    gelu_new(out, x)  # the same formula, factored differently


KERNELS = (gelu_quick, gelu_new, gelu_fast)
