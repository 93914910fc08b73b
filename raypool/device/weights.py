"""Computes checksums of weights on their own device, and copies weights between processes."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import torch
from torch import Tensor

_ROW_WORDS = 1 << 14
_ROWS_AT_ONCE = {"cpu": 8}
"""Few enough rows to fit a CPU's caches. A GPU takes `_MANY_ROWS`, for fewer kernel launches."""
_MANY_ROWS = 512


@torch.no_grad()
def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return a checksum that is the same on any device. It detects accidents, not forgeries.

    Copying a large model to the host would take seconds. So each row of 32-bit words is multiplied
    by fixed random numbers and summed, modulo 2**64, and only the sums are hashed.
    """
    seeded = torch.Generator().manual_seed(0)
    factors = torch.randint(-(2**63), 2**63 - 1, [_ROW_WORDS], generator=seeded)
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        factors = factors.to(tensor.device)
        hasher.update(f"{name} {tensor.dtype} {[*tensor.shape]}".encode())
        sums = [(rows * factors[: rows.shape[1]]).sum(1) for rows in _rows(_bytes(tensor))]
        hasher.update(torch.cat(sums).cpu().numpy().tobytes())
    return hasher.hexdigest()


def write_tensors(tensors: Mapping[str, Tensor], file: BinaryIO) -> None:
    for _, tensor in sorted(tensors.items()):
        file.write(_bytes(tensor).cpu().numpy().data)


@torch.no_grad()
def overwrite_tensors(tensors: Mapping[str, Tensor], written: memoryview) -> None:
    """Overwrite the tensors with what `write_tensors` wrote for the same names, shapes and dtypes.

    They change in place, because a CUDA graph reads them at fixed addresses.
    """
    if (nbytes := sum(tensor.nbytes for tensor in tensors.values())) != len(written):
        raise ValueError(f"expected {nbytes:,} bytes of weights, got {len(written):,}")
    for _, tensor in sorted(tensors.items()):
        own, written = bytearray(written[: tensor.nbytes]), written[tensor.nbytes :]
        if own:
            tensor.copy_(torch.frombuffer(own, dtype=tensor.dtype).view(tensor.shape))


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)


def _rows(data: Tensor) -> Iterator[Tensor]:
    """Yield the bytes as full rows of 32-bit words, several at a time, then the rest as one row."""
    data = data.clone() if data.storage_offset() % 4 else data
    whole = len(data) - len(data) % (4 * _ROW_WORDS)
    if whole:
        rows = data[:whole].view(torch.int32).view(-1, _ROW_WORDS)
        yield from rows.split(_ROWS_AT_ONCE.get(data.device.type, _MANY_ROWS))
    rest = data[whole:]
    padding = -len(rest) % 4 if len(rest) else 4
    yield torch.cat([rest, rest.new_zeros(padding)]).view(torch.int32)[None]
