"""The GPU of the paced model: it takes time, and its tensors cost the host nothing.

A copy between the host and the GPU takes the time that PCIe needs, and moves no data. Every other
copy is real, so a server pays for just those copies that it would make on a GPU's host.
"""

import fcntl
import mmap
import time
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from raypool.bench.paced import BUS_BYTES_PER_S

_SLICE_S = 0.002
_SEATS = "engine", "encoder"
_LEAST_DMA_BYTES = 1 << 20


class PacedGpu:
    """One process's use of a simulated GPU. Two processes that are busy at once halve its speed."""

    def __init__(
        self, slowdown: float, shared_in: Path | None = None, seat: str = "engine"
    ) -> None:
        """With `shared_in`, the nth engine and the nth encoder of that folder share a GPU."""
        self._slowdown, self._seat = slowdown, _SEATS.index(seat)
        self._is_busy = mmap.mmap(-1, len(_SEATS))
        self._resident = torch.empty(0, dtype=torch.uint8)
        self.bus_bytes = 0
        for number in count() if shared_in else ():
            assert shared_in is not None
            self._file = (shared_in / f"gpu-{number}").open("a+b")
            try:  # the lock ends with the process, so a replacement gets the same seat
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._seat)
            except OSError:
                continue
            self._file.truncate(len(_SEATS))
            self._is_busy = mmap.mmap(self._file.fileno(), len(_SEATS))
            self._is_busy[self._seat] = 0
            break

    def compute(self, seconds: float) -> None:
        left_s, last_s = seconds * self._slowdown, time.perf_counter()
        self._is_busy[self._seat] = 1
        while left_s > 0:
            sharers = sum(self._is_busy[:])
            time.sleep(min(left_s * sharers, _SLICE_S * self._slowdown))
            now_s = time.perf_counter()
            left_s -= (now_s - last_s) / sharers
            last_s = now_s
        self._is_busy[self._seat] = 0

    def cross_bus(self, nbytes: int) -> None:
        self.bus_bytes += nbytes
        time.sleep(nbytes / BUS_BYTES_PER_S * self._slowdown)

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Host memory whose pages are all in place, as those of a pinned buffer are."""
        if len(self._resident) < nbytes:
            self._resident = torch.full((nbytes,), 0, dtype=torch.uint8)
        return self._resident[:nbytes]

    def upload(self, tensor: torch.Tensor) -> None:
        """Copy from pageable memory, which CUDA does through a pinned buffer."""
        self.pinned(tensor.nbytes).numpy()[:] = tensor.reshape(-1).view(torch.uint8).numpy()
        self.cross_bus(tensor.nbytes)

    def install(self) -> None:
        """Make this the process's GPU, and take each large `non_blocking` copy for a DMA."""
        OnGpu.gpu, copy = self, torch.Tensor.copy_

        @wraps(copy)
        def copy_or_dma(to: Any, source: Any, non_blocking: bool = False) -> Any:
            if not non_blocking or to.nbytes < _LEAST_DMA_BYTES:
                return copy(to, source, non_blocking)
            self.cross_bus(to.nbytes)
            return to

        torch.Tensor.copy_ = copy_or_dma


class OnGpu(torch.Tensor):
    """A tensor in the simulated GPU's memory. Its pages are never touched."""

    gpu: ClassVar[PacedGpu]

    @classmethod
    def empty(cls, rows: int, width: int) -> torch.Tensor:
        return torch.empty(rows, width).as_subclass(cls)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is not np.copyto:
            return NotImplemented
        return self.gpu.cross_bus(self.nbytes)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match getattr(func, "__name__", None):
            case "copy_":
                if isinstance(args[0], cls) != isinstance(args[1], cls):
                    cls.gpu.cross_bus(args[0].nbytes)
                return args[0]
            case "__setitem__":  # the model runner's buffers are on the GPU too
                return None
            case "aminmax":
                return torch.zeros(()), torch.zeros(())
            case "cpu":
                (tensor,) = args
                cls.gpu.cross_bus(tensor.nbytes)
                return cls.gpu.pinned(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        return super().__torch_function__(func, types, args, kwargs)
