"""Runs a backend's batches so that a bad image fails alone and bad rows go nowhere."""

import logging
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import torch

from raypool.config import Config
from raypool.encoders.registry import create_backend
from raypool.errors import RaypoolError, describe
from raypool.media.decode import Media
from raypool.media.rows import to_rows
from raypool.media.samples import noise
from raypool.types import EncoderInfo, Rows

logger = logging.getLogger(__name__)


class BatchRunner:
    """Use it from one thread: CUDA graphs belong to the thread and stream that captured them."""

    def __init__(self, config: Config) -> None:
        self._dtype = getattr(torch, config.engine.args["dtype"])
        self.backend = backend = create_backend(config)
        backend.build(config.model)
        self.info = EncoderInfo(
            buckets=tuple(backend.buckets),
            max_batch_cost=backend.max_batch_cost,
            max_batch_items=backend.max_batch_items,
            width=backend.width or self._measure_width(),
            weight_bytes=backend.weight_bytes(),
        )

    def _measure_width(self) -> int:
        noise((224, 224)).save(file := BytesIO(), "PNG")
        sample = self.backend.preprocess(Media(file.getvalue()))
        with torch.inference_mode():
            return self.backend.forward_batch([sample.item], None)[0].shape[-1]

    def run(
        self, items: Sequence[Any], costs: Sequence[int], rung: int | None
    ) -> list[Rows | RaypoolError]:
        try:
            with torch.inference_mode():
                tensors = self.backend.forward_batch(items, rung)
                if len(tensors) != len(items):
                    raise ValueError(f"got {len(tensors)} tensors for {len(items)} images")
                return [self._checked(*pair) for pair in zip(tensors, costs, strict=True)]
        except Exception as error:
            if len(items) == 1 and rung is None:
                logger.exception("An image failed in the encoder")
                return [RaypoolError(f"the encoder failed: {describe(error)}")]
        # Alone and eagerly, an image can suffer from no neighbour and no padding.
        pairs = zip(items, costs, strict=True)
        return [self.run([item], [cost], None)[0] for item, cost in pairs]

    def _checked(self, tensor: torch.Tensor, cost: int) -> Rows:
        if tensor.shape != (cost, self.info.width):
            raise ValueError(f"expected rows {[cost, self.info.width]}, got {[*tensor.shape]}")
        tensor = tensor.to(self._dtype)
        if not tensor.isfinite().all():
            raise ValueError("the rows are not finite")
        return to_rows(tensor)


def free_gpu_share() -> float:
    """How much of this process's GPU nobody holds. 1 if it uses none."""
    if not torch.cuda.is_initialized():
        return 1.0
    free, total = torch.cuda.mem_get_info()
    return free / total
