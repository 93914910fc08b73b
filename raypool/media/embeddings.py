"""The wire format of a client's embeddings: a safetensors file with one tensor. Never a pickle."""

from typing import Any

import pybase64
import safetensors.torch
import torch

from raypool.errors import BadRequestError


def embeddings_file(tensor: Any) -> bytes:
    given = torch.as_tensor(tensor).detach()
    own = given.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return safetensors.torch.save({"embeddings": own})


def embeddings_to_uri(tensor: Any) -> str:
    """Pack embeddings, a `[tokens, width]` tensor or array, into a `data:` URI, in their dtype."""
    payload = pybase64.b64encode(embeddings_file(tensor)).decode()
    return f"data:application/x-safetensors;base64,{payload}"


def load_embeddings(file: bytes, width: int) -> torch.Tensor:
    try:
        tensors = safetensors.torch.load(file)
    except Exception as error:  # the parser's errors, and torch's about dtypes and sizes
        raise BadRequestError(
            f"expected embeddings in a safetensors file, as `embeddings_to_uri` writes: {error}"
        ) from None
    if len(tensors) != 1:
        raise BadRequestError(f"expected one tensor, got {len(tensors)}")
    (tensor,) = tensors.values()
    if tensor.ndim != 2 or tensor.shape[1] != width or not len(tensor):
        raise BadRequestError(
            f"expected shape [rows, {width}] with at least one row, got {[*tensor.shape]}"
        )
    if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise BadRequestError(f"expected floating point of 16 bits or more, got {tensor.dtype}")
    return tensor
