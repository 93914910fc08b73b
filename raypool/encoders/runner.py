"""Runs a backend's batches so that a bad image fails alone and bad rows go nowhere."""

import logging
import os
import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from raypool.encoders.startup import build_backend
from raypool.errors import RaypoolError, describe
from raypool.media.rows import to_rows
from raypool.types import GraphStatus, Resolved, Rows

logger = logging.getLogger(__name__)


class BatchRunner:
    """Run it on one thread: CUDA graphs belong to the thread and stream that captured them."""

    def __init__(self, resolved: Resolved) -> None:
        self._dtype = getattr(torch, resolved.config.engine.args["dtype"])
        self._graphs_off = resolved.config.encoder.graphs == "off"
        self._is_vllm = resolved.config.encoder.backend == "vllm"
        self._graph_runs = self._eager_runs = 0
        self.backend, self.info = build_backend(resolved)

    def graph_status(self) -> GraphStatus:
        """The backend's own word. Failing that, a batch with a rung counts as graphed."""
        status = self.backend.graph_status()
        if status is None:
            status = GraphStatus(self._graph_runs, self._eager_runs, "ready")
            if not self.info.buckets:
                status = replace(status, graphs="off", eager_reason="the backend has no buckets")
        return replace(status, eager_reason="encoder.graphs is off") if self._graphs_off else status

    def stage(self, pickles: Sequence[Any]) -> list[Any]:
        """A batch's items, from what the preprocessors stored. Any thread may call this."""
        items = [*map(pickle.loads, pickles)]
        try:
            return cast(Any, self.backend).stage(items) if self._is_vllm else items
        except Exception as error:
            _exit_if_device_failed(error)
            raise

    def run(
        self, items: Sequence[Any], costs: Sequence[int], rung: int | None
    ) -> list[Rows | RaypoolError]:
        if rung not in self.info.buckets:  # this encoder's capture failed, and another's did not
            rung = None
        try:
            with torch.inference_mode():
                tensors = self.backend.forward_batch(items, rung)
                self._graph_runs += rung is not None
                self._eager_runs += rung is None
                if len(tensors) != len(items):
                    raise ValueError(f"got {len(tensors)} tensors for {len(items)} images")
                return [self._checked(*pair) for pair in zip(tensors, costs, strict=True)]
        except Exception as error:
            _exit_if_device_failed(error)
            is_too_large = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if len(items) == 1 and rung is None:
                logger.exception("An image failed in the encoder")
                return [RaypoolError(f"the encoder failed: {describe(error)}")]
        # Out here, the failed pass's tensors are free. A batch that was too large goes on in
        # halves. Otherwise each image runs alone, where no neighbour or padding can harm it.
        step = -(-len(items) // 2) if is_too_large else 1
        parts = (slice(start, start + step) for start in range(0, len(items), step))
        return [rows for part in parts for rows in self.run(items[part], costs[part], None)]

    def _checked(self, tensor: torch.Tensor, cost: int) -> Rows:
        if tensor.shape != (cost, self.info.width):
            raise ValueError(f"expected rows {[cost, self.info.width]}, got {[*tensor.shape]}")
        tensor = tensor.to(self._dtype)
        if not tensor.isfinite().all():
            raise ValueError("the rows are not finite")
        return to_rows(tensor)


def _exit_if_device_failed(error: Exception) -> None:
    """Every later call on that device would fail too. The supervisor starts another encoder."""
    if isinstance(error, torch.AcceleratorError) and not isinstance(error, torch.OutOfMemoryError):
        logger.error("The encoder's device has failed", exc_info=error)
        os._exit(1)


def free_gpu_share() -> float:
    """How much of this process's GPU nobody holds. 1 if it uses none."""
    if not torch.cuda.is_initialized():
        return 1.0
    free, total = torch.cuda.mem_get_info()
    return free / total
