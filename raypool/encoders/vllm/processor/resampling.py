"""Bounds the memory that vLLM's resampler takes for a long sound."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_BLOCK_VALUES = 1 << 24
_ALIGNMENT = 64
"""A block has a multiple of this many outputs, or torch would round its last ones differently."""


class ConvolutionInBlocks(TorchFunctionMode):
    """Computes the resampler's convolution a block of outputs at a time.

    torch first copies the input once for each output's window. For half an hour at 48 kHz, that
    copy would take 4.7 GB.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.conv1d or len(args) != 2 or kwargs.keys() != {"stride"}:
            return func(*args, **kwargs)
        (samples, kernel), stride = args, kwargs["stride"]
        window = kernel.shape[-1]
        step = stride * _ALIGNMENT * max(1, _BLOCK_VALUES // window // _ALIGNMENT)
        starts = range(0, samples.shape[-1] - window + 1, step)
        blocks = (samples[..., start : start + step - stride + window] for start in starts)
        return torch.cat([func(block, kernel, stride=stride) for block in blocks], -1)
