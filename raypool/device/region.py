"""Shared memory through which rows reach a device, with one copy on the host.

One process writes rows into the region. Every rank of an engine maps it, pins it, and copies from
it to its own device. Which offsets are free is the caller's to know.
"""

import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch

from raypool.errors import ConfigError
from raypool.media.rows import to_tensor
from raypool.types import Rows

_FOLDER = "/dev/shm"


@dataclass(frozen=True)
class Extent:
    """Where one image's rows lie in a region."""

    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * getattr(torch, self.dtype).itemsize


class Region:
    """The writer's side. Its file has no name, so it ends with its processes, however they end."""

    def __init__(self, nbytes: int) -> None:
        self._file = tempfile.TemporaryFile(dir=_FOLDER)  # noqa: SIM115
        try:
            # Claimed now, because a write to a full tmpfs would kill the process with SIGBUS.
            os.posix_fallocate(self._file.fileno(), 0, nbytes)
        except OSError as error:
            self._file.close()
            raise ConfigError(
                f"{_FOLDER} cannot hold a region of {nbytes:,} bytes: {error.strerror}. Enlarge it "
                "with Docker's --shm-size, or on Kubernetes with an emptyDir of medium Memory"
            ) from None
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        """What a `RegionReader` on this machine opens, until `close`."""
        self._bytes = _mapped(self.path)

    def write(self, offset: int, pieces: Sequence[Rows]) -> Extent:
        """Lay an image's pieces, such as its tiles, side by side."""
        tensors = [to_tensor(piece) for piece in pieces]
        if len(kinds := {(piece.shape[1:], piece.dtype) for piece in pieces}) != 1:
            raise ValueError(f"an image's pieces must have one width and dtype, not {kinds}")
        costs = [len(tensor) for tensor in tensors]
        extent = Extent(offset, (sum(costs), *pieces[0].shape[1:]), pieces[0].dtype)
        for place, tensor in zip(_view(self._bytes, extent).split(costs), tensors, strict=True):
            place.copy_(tensor)
        return extent

    def close(self) -> None:
        """Readers keep what they have mapped."""
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._file.close()


class RegionReader:
    """One rank's side. Use it on one thread."""

    def __init__(self, path: str, device: torch.device) -> None:
        self._bytes, self._device = _mapped(path), device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._copies: deque[tuple[Extent, torch.cuda.Event | None]] = deque()
        self._unpin = None if self._stream is None else self._pin(self._stream)

    def _pin(self, stream: torch.cuda.Stream) -> Callable[[], object]:
        memory, cuda = self._bytes, torch.cuda.cudart()
        with torch.cuda.device(self._device):
            torch.cuda.check_error(cuda.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))

        def unpin() -> None:
            stream.synchronize()
            torch.cuda.check_error(cuda.cudaHostUnregister(memory.data_ptr()))

        # Also without `close`: CUDA would take whatever is next mapped there for the region.
        return weakref.finalize(self, unpin)

    def load(self, extent: Extent) -> torch.Tensor:
        """The rows on the device. The current stream waits for them, and the host does not."""
        source = _view(self._bytes, extent)
        if self._stream is None:
            self._copies.append((extent, None))
            return source.to(self._device, copy=True)  # a view would change with the next write
        with torch.cuda.stream(self._stream):
            rows = source.to(self._device, non_blocking=True)
        self._copies.append((extent, arrived := self._stream.record_event()))
        current = torch.cuda.current_stream(self._device)
        current.wait_event(arrived)
        rows.record_stream(current)
        return rows

    def finished(self) -> list[Extent]:
        """The loads that have ended since the last call. Until then, nobody may write there."""
        ended = []
        while self._copies and ((arrived := self._copies[0][1]) is None or arrived.query()):
            ended.append(self._copies.popleft()[0])
        return ended

    def close(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._bytes = torch.empty(0, dtype=torch.uint8)


def _mapped(path: str) -> torch.Tensor:
    """The mapping lasts as long as the tensor. Its pages are faulted in now, not by a request."""
    with Path(path).open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _view(memory: torch.Tensor, extent: Extent) -> torch.Tensor:
    dtype, end = getattr(torch, extent.dtype), extent.offset + extent.nbytes
    if extent.offset < 0 or end > len(memory):
        raise ValueError(f"bytes {extent.offset} to {end} are outside a region of {len(memory)}")
    if extent.offset % dtype.itemsize:
        raise ValueError(f"offset {extent.offset} is not aligned for {extent.dtype}")
    return memory[extent.offset : end].view(dtype).view(extent.shape)
