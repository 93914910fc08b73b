"""Rows as tensors: to and from the form in which the object store shares them, and compared."""

import warnings
from collections.abc import Sequence

import torch

from raypool.errors import GraphError
from raypool.protocol.media import Rows

# The store's memory is read-only, which torch cannot express. Nothing writes to rows.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_rows(tensor: torch.Tensor) -> Rows:
    """A copy: a view would keep its whole batch alive, or change with a graph's next replay."""
    return as_rows(tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))


def as_rows(tensor: torch.Tensor) -> Rows:
    """A view of a contiguous tensor on the host, without a copy."""
    data = tensor.view(-1).view(torch.uint8).numpy()
    return Rows(data, tuple(tensor.shape), dtype_name(tensor.dtype))


def to_tensor(rows: Rows) -> torch.Tensor:
    """A view, without a copy."""
    return torch.from_numpy(rows.data).view(getattr(torch, rows.dtype)).view(rows.shape)


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    size = expected.float().norm().clamp(min=1e-12)
    return float((got.float() - expected.float()).norm() / size)


def compare(graphed: Sequence[torch.Tensor], eager: Sequence[torch.Tensor]) -> float:
    """The worst relative error of an image. Raises if rounding cannot explain it."""
    errors = []
    for got, expected in zip(graphed, eager, strict=True):
        if got.shape != expected.shape:
            raise GraphError(f"the graph gave shape {[*got.shape]}, eager {[*expected.shape]}")
        tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
        errors.append(error := relative_error(got, expected))
        if not error <= tolerance:  # also true of NaN
            raise GraphError(f"the graph differs from eager by {error:.2g} (limit {tolerance:g})")
    return max(errors)
