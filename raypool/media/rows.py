"""Converts embeddings between tensors and `Rows`, their form in the object store.

It also compares a graph's embeddings with those of the eager tower.
"""

import warnings
from collections.abc import Sequence

import torch

from raypool.errors import GraphError
from raypool.protocol.media import Rows

# The object store's memory is read-only, which torch cannot express. Nothing writes to embeddings.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_rows(tensor: torch.Tensor) -> Rows:
    """Copy a tensor into `Rows`.

    A view would keep the tensor's whole batch alive, or change with a graph's next replay.
    """
    return as_rows(tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))


def as_rows(tensor: torch.Tensor) -> Rows:
    """View a contiguous CPU tensor as `Rows`, without a copy."""
    data = tensor.view(-1).view(torch.uint8).numpy()
    return Rows(data, tuple(tensor.shape), dtype_name(tensor.dtype))


def to_tensor(rows: Rows) -> torch.Tensor:
    """View `Rows` as a tensor, without a copy."""
    return torch.from_numpy(rows.data).view(getattr(torch, rows.dtype)).view(rows.shape)


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    size = expected.float().norm().clamp(min=1e-12)
    return float((got.float() - expected.float()).norm() / size)


def compare(graphed: Sequence[torch.Tensor], eager: Sequence[torch.Tensor]) -> float:
    """Return the largest relative error of any item. Raises if rounding cannot explain an error."""
    errors = []
    for got, expected in zip(graphed, eager, strict=True):
        if got.shape != expected.shape:
            raise GraphError(f"the graph gave shape {[*got.shape]}, eager {[*expected.shape]}")
        tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
        errors.append(error := relative_error(got, expected))
        if not error <= tolerance:  # also true of NaN
            raise GraphError(f"the graph differs from eager by {error:.2g} (limit {tolerance:g})")
    return max(errors)
