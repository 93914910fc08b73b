"""Brings a batch's embeddings to the host, while the tower goes on with the next batch."""

import logging
from collections.abc import Sequence
from functools import cache, partial

import torch

from raypool.media.rows import as_rows
from raypool.protocol.media import Rows

logger = logging.getLogger(__name__)
_AT_ONCE = 2
"""Buffers of each size: one batch goes into the object store while the next leaves the GPU."""
_LEAST_RESERVED_BYTES = 64 << 10


def is_finite(tensor: torch.Tensor) -> torch.Tensor:
    """Whether every value is finite. The answer is on the tensor's device, so nobody waits yet."""
    # The extremes show a NaN or an infinity in one pass. `isfinite` makes four temporaries.
    return torch.stack(tensor.aminmax()).isfinite().all()


class Download:
    """The copy of one batch to the host. Create it on the tower's thread, and wait on any other.

    From a GPU, the embeddings are copied on a side stream, into pinned memory. That memory comes
    from torch's cache, and returns there when the batch's last `Rows` is freed. So put the `Rows`
    in the object store, and keep no reference to them.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> None:
        """Takes a `[cost, width]` tensor per item. Raises `ValueError` if a value is not finite."""
        self._costs = [len(tensor) for tensor in tensors]
        # A copy, because the tensors may be views of what a graph's next replay overwrites.
        batch = tensors[0].new_empty(sum(self._costs), tensors[0].shape[1], dtype=dtype)
        for place, tensor in zip(batch.split(self._costs), tensors, strict=True):
            place.copy_(tensor.detach())
        if not is_finite(batch):
            raise ValueError("the embeddings are not finite")

        self._arrived: torch.cuda.Event | None = None
        if batch.is_cuda:
            stream = _side_stream(batch.device)
            stream.wait_stream(torch.cuda.current_stream(batch.device))
            batch.record_stream(stream)
            with torch.cuda.stream(stream):
                self._batch = batch.to("cpu", non_blocking=True)  # torch pins this copy's result
            self._arrived = stream.record_event(torch.cuda.Event(blocking=True))
        else:
            self._batch = batch

    def wait(self) -> list[Rows]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [as_rows(rows) for rows in self._batch.cpu().split(self._costs)]


def reserve_pinned_memory(most_bytes: int) -> None:
    """Fill torch's cache of pinned memory for batches of up to `most_bytes`.

    Pinning on demand would stall the GPU for milliseconds. torch rounds each request up to a power
    of two, and reuses a buffer only for that same size.
    """
    nbytes = _LEAST_RESERVED_BYTES
    new_buffer = partial(torch.empty, dtype=torch.uint8, pin_memory=True)
    try:
        while nbytes < 2 * most_bytes:
            _held = [new_buffer(nbytes) for _ in range(_AT_ONCE)]
            nbytes *= 2
    except RuntimeError as error:  # smaller batches can still be served
        logger.warning(
            "CUDA cannot pin %d bytes, so the largest batches may fail: %s", nbytes, error
        )


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
