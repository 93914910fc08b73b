"""Tensors to and from the form in which the object store shares them."""

import warnings

import torch

from raypool.types import Rows

# The store's memory is read-only, which torch cannot express. Nothing writes to rows.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_rows(tensor: torch.Tensor) -> Rows:
    """A copy: a view would keep its whole batch alive, or change with a graph's next replay."""
    own = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return Rows(own.flatten().view(torch.uint8).numpy(), tuple(own.shape), dtype_name(own.dtype))


def to_tensor(rows: Rows) -> torch.Tensor:
    """A view, without a copy."""
    return torch.from_numpy(rows.data).view(getattr(torch, rows.dtype)).view(rows.shape)
