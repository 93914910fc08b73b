"""Pickles pixels, layouts and prompts. torch's own pickling is slow, and copies a tensor thrice."""

from dataclasses import replace
from io import BytesIO
from typing import Any

import cloudpickle
import torch

from raypool.media.rows import as_rows, to_tensor


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if is_plain and value.numel() and not value.requires_grad:
            flat = value.contiguous().as_strided([value.numel()], [1])
            return to_tensor, (replace(as_rows(flat), shape=tuple(value.shape)),)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    """Pickle a value for `pickle.loads`, with its tensors as raw bytes."""
    _Pickler(file := BytesIO()).dump(value)
    return file.getvalue()
