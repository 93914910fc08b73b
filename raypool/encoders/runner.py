"""Runs a backend's batches so that a bad item fails alone, and bad embeddings are never served."""

import gc
import logging
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from raypool.device.download import Download
from raypool.device.weights import checksum, overwrite_tensors
from raypool.encoders.startup import build_backend
from raypool.errors import RaypoolError, describe
from raypool.protocol.encoder import BatchLimits
from raypool.protocol.engine import GpuShares
from raypool.protocol.media import Rows
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.status import GraphStatus
from raypool.vllm_compat.names import Flag

logger = logging.getLogger(__name__)
_UNMEASURED_SHARE = 0.1
"""The share of a shared GPU to reserve for a backend whose largest image is not known."""
_MOST_CONTEXT_BYTES = 1 << 30
"""An upper bound on the memory that CUDA takes besides torch's.

In a container, this memory cannot be told apart from that of other programs.
"""


class BatchRunner:
    """Builds an encoder's backend, and runs batches on it.

    Use it on one thread: CUDA graphs belong to the thread and stream that captured them.
    """

    def __init__(
        self, resolved: ResolvedModel, shares_gpu: bool = False, limits: BatchLimits | None = None
    ) -> None:
        self._dtype = getattr(torch, resolved.config.engine.args[Flag.DTYPE])
        self._graphs_off = resolved.config.encoder.graphs == "off"
        self._graph_runs = self._eager_runs = 0
        self.backend, self.info = build_backend(resolved, shares_gpu, limits)
        # The `vllm` backend has already reserved its memory, by running its worst-case batch.
        self._has_room = self.backend.uses_model_processor

    def gpu_shares(self) -> GpuShares:
        """How much of its GPU this process holds, and how much it leaves to an engine."""
        if not torch.cuda.is_initialized():
            return GpuShares()
        free, total = torch.cuda.mem_get_info()
        if not self._has_room:
            self._has_room, nbytes = True, int(min(_UNMEASURED_SHARE * total, free / 2))
            torch.empty(nbytes, dtype=torch.uint8, device="cuda")  # torch caches it for batches
            free, _ = torch.cuda.mem_get_info()
        own = min(total - free, torch.cuda.memory_reserved() + _MOST_CONTEXT_BYTES)
        return GpuShares(free / total, own / total)

    def load_tower(self, written: memoryview, expected: str) -> None:
        """Load the weights that an engine wrote. Raises unless `expected` is their checksum."""
        tensors, first = self.backend.model_tensors() or {}, self.info.tower_checksum
        with _watching_the_device(), self.backend.updating_tensors(expected == first):
            overwrite_tensors(tensors, written)
            if checksum(tensors) != expected:
                raise RaypoolError("the tower's weights did not arrive as the engines have them")

    def sleep(self) -> None:
        self.backend.give_up_memory()
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def wake(self) -> None:
        self.backend.take_back_memory()
        if self._has_room and not self.backend.uses_model_processor:
            self._has_room = False
            self.gpu_shares()

    def graph_status(self) -> GraphStatus:
        """Return the backend's status. If it has none, batches with a bucket count as graphed."""
        status = self.backend.graph_status()
        if status is None:
            status = GraphStatus(self._graph_runs, self._eager_runs, "ready")
            if not self.info.buckets:
                status = replace(status, graphs="off", eager_reason="the backend has no buckets")
        return replace(status, eager_reason="encoder.graphs is off") if self._graphs_off else status

    def unpack(self, pickles: Sequence[Any]) -> Sequence[Any]:
        """Unpack a batch's items from the preprocessors' pickles. Any thread may call this."""
        pieces = [*map(pickle.loads, pickles)]
        with _watching_the_device():
            return self.backend.unpack_items(pieces)

    def run(
        self, items: Sequence[Any], costs: Sequence[int], bucket: int | None
    ) -> list[Download | RaypoolError]:
        """Run the tower. The embeddings may still be on the device: `collect` waits for them."""
        if bucket not in self.info.buckets:  # this encoder's capture failed, and another's did not
            bucket = None
        try:
            with _watching_the_device(), torch.inference_mode():
                tensors = self.backend.forward_batch(items, bucket)
                self._graph_runs += bucket is not None
                self._eager_runs += bucket is None
                self._check_shapes(tensors, costs)
                return [Download(tensors, self._dtype)]
        except Exception as error:
            is_too_large = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if len(items) == 1 and bucket is None:
                logger.exception("An image failed in the encoder")
                return [RaypoolError(f"the encoder failed: {describe(error)}")]
        # Outside the `except` block, the failed pass's tensors are freed. A batch that was too
        # large is retried in halves. Otherwise each item runs alone, where no neighbour or padding
        # can harm it.
        step = -(-len(items) // 2) if is_too_large else 1
        parts = (slice(start, start + step) for start in range(0, len(items), step))
        return [each for part in parts for each in self.run(items[part], costs[part], None)]

    def collect(self, outcomes: Sequence[Download | RaypoolError]) -> list[Rows | RaypoolError]:
        """Wait for `run`'s result: each item's embeddings or error. Any thread may call this."""
        results: list[Rows | RaypoolError] = []
        with _watching_the_device():
            for outcome in outcomes:
                results += outcome.wait() if isinstance(outcome, Download) else [outcome]
        return results

    def _check_shapes(self, tensors: Sequence[torch.Tensor], costs: Sequence[int]) -> None:
        if len(tensors) != len(costs):
            raise ValueError(f"got {len(tensors)} tensors for {len(costs)} images")
        for tensor, cost in zip(tensors, costs, strict=True):
            if tensor.shape != (cost, self.info.width):
                raise ValueError(f"expected shape {[cost, self.info.width]}, got {[*tensor.shape]}")


@contextmanager
def _watching_the_device() -> Iterator[None]:
    """Exit the process if the device fails, as every later call on the device would fail too.

    The supervisor then starts a new encoder.
    """
    try:
        yield
    except torch.AcceleratorError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        logger.exception("The encoder's device has failed")
        os._exit(1)
