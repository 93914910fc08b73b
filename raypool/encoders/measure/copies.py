"""Measures what it costs to move one image's embeddings off the device and back."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from raypool.device.download import Download
from raypool.device.graph_runner import GraphRunner
from raypool.device.region import Region, RegionReader
from raypool.encoders.measure.timing import in_turns
from raypool.encoders.measure.towers import Subject
from raypool.errors import RaypoolError
from raypool.media.rows import to_rows, to_tensor

# Copies rotate among several buffers, so that none is served from a processor's cache.
_BUFFERS = 8
_BATCHES = 8


def measure_copies(subject: Subject, seconds: float) -> Iterator[dict[str, Any]]:
    """Time each kind of copy, in milliseconds. Raises unless a round trip keeps every bit."""
    (rows,) = subject.tower(subject.images(1))
    device, pins = rows.device, rows.is_cuda
    stored = deque(to_rows(rows) for _ in range(_BUFFERS))
    with (
        closing(Region(_BUFFERS * rows.nbytes)) as region,
        closing(RegionReader(region.path, device)) as reader,
    ):
        downloaded = Download([rows], rows.dtype).wait()
        slots = ([(i * rows.nbytes, rows.nbytes)] for i in range(_BUFFERS))
        extents = deque(region.write(runs, downloaded) for runs in slots)
        if not all(reader.load(extent).equal(rows) for extent in extents):
            raise RaypoolError("rows changed on their way off the device and back")

        def pin_first() -> None:
            pinned = torch.empty_like(rows, device="cpu", pin_memory=pins)
            pinned.copy_(to_tensor(_next(stored))).to(device, non_blocking=True)

        ways: dict[str, Callable[[], object]] = {
            "from the device, pageable": lambda: to_rows(rows),
            "from the device, pinned": lambda: Download([rows], rows.dtype).wait(),
            "to the device, pageable": lambda: to_tensor(_next(stored)).to(device, copy=True),
            "to the device, pinning a copy": pin_first,
            "into the region": lambda: region.write(_next(extents).runs, [_next(stored)]),
            "to the device, from the region": lambda: (
                reader.load(_next(extents)),
                reader.finished(),
            ),
        }
        for name, ms in in_turns(ways, seconds, lambda call_s: 1e3 * call_s).items():
            yield {"copy": name, "MB": rows.nbytes / 1e6, "ms": ms}


def measure_delivery(subject: Subject, runner: GraphRunner, seconds: float) -> dict[str, Any]:
    """Measure images per second on the smallest bucket, for each way of copying to the host."""
    bucket = runner.buckets[0]
    images = subject.images(bucket // runner.tile_cost).split(1)

    def batches() -> Iterator[list[Tensor]]:
        return (runner.run(images, bucket) for _ in range(_BATCHES))

    def pageable(batch: list[Tensor]) -> object:
        return [to_rows(rows) for rows in batch]

    def download(batch: list[Tensor]) -> Download:
        return Download(batch, subject.dtype)

    def overlapped() -> None:
        before = None
        for each in map(download, batches()):
            if before is not None:
                before.wait()
            before = each

    ways: dict[str, Callable[[], object]] = {
        "left on the device/s": lambda: deque(batches(), 0),
        "pageable/s": lambda: deque(map(pageable, batches()), 0),
        "pinned/s": lambda: deque((download(batch).wait() for batch in batches()), 0),
        "pinned, overlapped/s": overlapped,
    }
    rates = in_turns(ways, seconds, lambda call_s: _BATCHES * len(images) / call_s)
    return {"bucket": bucket, **rates}


def _next(ring: deque[Any]) -> Any:
    ring.rotate()
    return ring[0]
