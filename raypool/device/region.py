"""The staging region: shared memory through which embeddings reach a device, with one host copy.

One process writes embeddings into the region. Every rank of an engine maps the region, pins it, and
copies from it to the rank's own device. An engine's outbox is a region too, which is used the other
way round. The caller keeps track of which bytes are free.
"""

import ctypes
import logging
import mmap
import os
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from raypool.device.download import is_finite
from raypool.errors import ConfigError
from raypool.protocol.engine import Runs, SharedMemory
from raypool.protocol.media import Rows

logger = logging.getLogger(__name__)
_FOLDER = "/dev/shm"
_THREADS, _LEAST_PART_BYTES = min(4, len(os.sched_getaffinity(0))), 4 << 20
"""One thread copies about 10 GB a second, which is far less than the memory can."""


@dataclass(frozen=True)
class Extent:
    """Where one item's embeddings lie in a staging region."""

    runs: Runs
    shape: tuple[int, ...]
    dtype: str


def shared_memory() -> SharedMemory:
    usage = shutil.disk_usage(_FOLDER)
    return SharedMemory(usage.total, usage.free)


class Region:
    """A staging region, as the process that writes to it holds it.

    The region's file has no name, so the memory is freed when its processes end, however they end.
    """

    def __init__(self, nbytes: int) -> None:
        self._file = tempfile.TemporaryFile(dir=_FOLDER)  # noqa: SIM115
        try:
            # Claimed now, because a write to a full tmpfs would kill the process with SIGBUS.
            os.posix_fallocate(self._file.fileno(), 0, nbytes)
        except OSError as error:
            self._file.close()
            raise ConfigError(
                f"{_FOLDER} cannot hold a staging region of {nbytes:,} bytes: {error.strerror}. "
                "Enlarge it with Docker's --shm-size, or on Kubernetes with an emptyDir of medium "
                "Memory"
            ) from None
        self.nbytes = nbytes
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        """The path that a `RegionReader` on this machine opens. It is valid until `close`."""
        self._bytes = _mapped(self.path)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="region")

    def write(self, runs: Runs, pieces: Sequence[Rows]) -> Extent:
        """Write an item's pieces, such as its tiles, end to end. They must fill `runs` exactly."""
        if len(kinds := {(piece.shape[1:], piece.dtype) for piece in pieces}) != 1:
            raise ValueError(f"an image's pieces must have one width and dtype, not {kinds}")
        places = deque(place.numpy() for place in _views(self._bytes, runs))
        if (room := sum(map(len, places))) != (nbytes := sum(len(p.data) for p in pieces)):
            raise ValueError(f"{nbytes} bytes of embeddings do not fill runs of {room}")
        targets, sources = [], []
        most = max(_LEAST_PART_BYTES, -(-nbytes // _THREADS))
        for data in (piece.data for piece in pieces):
            while len(data):
                length = min(len(data), len(place := places.popleft()), most)
                targets.append(place[:length])
                sources.append(data[:length])
                data = data[length:]
                if length < len(place):
                    places.appendleft(place[length:])
        # numpy copies without the GIL.
        list((self._threads.map if nbytes > most else map)(np.copyto, targets, sources))
        shape = sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]
        return Extent(runs, shape, pieces[0].dtype)

    def view(self, start: int, nbytes: int) -> "NDArray[np.uint8]":
        (place,) = _views(self._bytes, [(start, nbytes)])
        return place.numpy()

    def close(self) -> None:
        """Release the writer's mapping. Readers keep the mappings that they already have."""
        self._threads.shutdown()
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._file.close()


class _PinnedRegion:
    """One rank's mapping of a region, and the stream for its copies. Use it on one thread."""

    def __init__(self, path: str, device: torch.device) -> None:
        self._bytes, self._device = _mapped(path), device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._unpin = None if self._stream is None else self._pin(self._stream)

    def _pin(self, stream: torch.cuda.Stream) -> Callable[[], object] | None:
        """Pin the region, and return the function that unpins it.

        If the driver refuses, return `None`. Copies then still work, but are slower.
        """
        memory, cuda = self._bytes, torch.cuda.cudart()
        with torch.cuda.device(self._device):
            result = cuda.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
        if result != cuda.cudaError.success:
            # torch's next kernel would raise the error, and torch has no call that clears it.
            ctypes.CDLL(None).cudaGetLastError()
            cause = cuda.cudaGetErrorString(result)
            logger.warning(
                "CUDA cannot pin the staging region (%s), so embeddings are copied slowly", cause
            )
            return None

        def unpin() -> None:
            stream.synchronize()
            torch.cuda.check_error(cuda.cudaHostUnregister(memory.data_ptr()))

        # Unpin even without `close`, or CUDA would mistake the next mapping there for the region.
        return weakref.finalize(self, unpin)

    def close(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._bytes = torch.empty(0, dtype=torch.uint8)


class RegionReader(_PinnedRegion):
    """Copies embeddings from a staging region to one rank's device."""

    def __init__(self, path: str, device: torch.device) -> None:
        super().__init__(path, device)
        self._copies: deque[tuple[Extent, torch.cuda.Event | None]] = deque()

    def load(self, extent: Extent) -> torch.Tensor:
        """Copy embeddings to the device. The current stream waits for them; the host does not."""
        if self._stream is None:
            self._copies.append((extent, None))
            return self._copy(extent)  # a view would change with the next write
        with torch.cuda.stream(self._stream):
            rows = self._copy(extent)
        self._copies.append((extent, arrived := self._stream.record_event()))
        current = torch.cuda.current_stream(self._device)
        current.wait_event(arrived)
        rows.record_stream(current)
        return rows

    def _copy(self, extent: Extent) -> torch.Tensor:
        rows = torch.empty(extent.shape, dtype=getattr(torch, extent.dtype), device=self._device)
        sources = _views(self._bytes, extent.runs)
        places = rows.view(-1).view(torch.uint8).split([len(source) for source in sources])
        for place, source in zip(places, sources, strict=True):
            place.copy_(source, non_blocking=True)
        return rows

    def finished(self) -> list[Extent]:
        """Return the extents whose loads have ended since the last call.

        Nobody may overwrite an extent before it is returned here.
        """
        ended = []
        while self._copies and ((arrived := self._copies[0][1]) is None or arrived.query()):
            ended.append(self._copies.popleft()[0])
        return ended


class RegionSaver(_PinnedRegion):
    """Copies embeddings from one rank's device to an outbox."""

    def save(self, rows: torch.Tensor | None, extent: Extent) -> Callable[[], bool]:
        """Start copying embeddings to the outbox. Neither the host nor the current stream waits.

        Returns a function for any thread, which waits for the copy and tells whether the embeddings
        have the extent's shape and are finite.
        """
        if rows is None or rows.shape != extent.shape:
            return lambda: False
        source = rows.to(getattr(torch, extent.dtype)).contiguous()
        (place,), data = _views(self._bytes, extent.runs), source.view(-1).view(torch.uint8)
        is_sound = is_finite(source)
        if self._stream is None:

            def copy() -> bool:
                # Not with torch, as a second team of OpenMP threads would slow every later step.
                np.copyto(place.numpy(), data)
                return bool(is_sound)

            return copy
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            place.copy_(data, non_blocking=True)
            verdict = is_sound.to("cpu", non_blocking=True)
        for tensor in (source, is_sound):
            tensor.record_stream(self._stream)
        arrived = self._stream.record_event(torch.cuda.Event(blocking=True))

        def wait() -> bool:
            arrived.synchronize()
            return bool(verdict)

        return wait


def _mapped(path: str) -> torch.Tensor:
    """Map a file for as long as the tensor lives. Pages are faulted in now, not by a request."""
    with Path(path).open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _views(memory: torch.Tensor, runs: Runs) -> list[torch.Tensor]:
    for start, length in runs:
        if start < 0 or start + length > len(memory):
            raise ValueError(f"{length} bytes at {start} are outside a region of {len(memory)}")
    return [memory[start : start + length] for start, length in runs]
