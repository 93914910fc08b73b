"""Compares graphs with the eager tower: each bucket's error and speed, and rounding errors."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from raypool.device.graph_runner import GraphRunner
from raypool.encoders.measure.timing import in_turns
from raypool.encoders.measure.towers import Subject
from raypool.media.rows import compare, relative_error

_STALE_SHARE = 16


def measure_bucket(
    subject: Subject, runner: GraphRunner, bucket: int, seconds: float
) -> dict[str, Any]:
    """Time a full batch that is already on the device. Raises if the graph disagrees with eager."""
    batch = subject.images(count := bucket // runner.tile_cost)
    images = batch.split(1)
    ways: dict[str, Callable[[], Any]] = {
        "graphed/s": partial(runner.run, images, bucket),
        "eager/s": partial(runner.run, images, None),
    }
    if subject.stock is not None:
        ways["transformers/s"] = partial(subject.stock, batch)
    graphed, *others = (way() for way in ways.values())
    error = max(compare(graphed, other) for other in others)
    rates = in_turns(ways, seconds, lambda call_s: count / call_s)
    return {"bucket": bucket, "images": count, "error": error, **rates}


def measure_rounding(subject: Subject) -> Iterator[dict[str, Any]]:
    """Measure how much one image's embeddings change for harmless reasons, and after a fault.

    The limit on a graph's error must lie between the two.
    """
    batch = subject.images(3)
    stale = batch[:1].clone()
    length = stale.numel() // _STALE_SHARE
    stale.view(-1)[:length] = batch[1].view(-1)[:length]
    other_kernel = SDPBackend.EFFICIENT_ATTENTION if batch.is_cuda else SDPBackend.MATH

    exact = None
    for name in ("float32", "float16", "bfloat16"):
        dtype = getattr(torch, name)
        tower, images = _cast(subject.tower, dtype), batch.to(dtype)
        alone = tower(images[:1])
        exact = alone if exact is None else exact
        with sdpa_kernel(other_kernel):
            by_other_kernel = tower(images[:1])
        yield {
            "dtype": name,
            "in a batch": relative_error(tower(images)[:1], alone),
            "other attention": relative_error(by_other_kernel, alone),
            "against float32": relative_error(alone, exact),
            "stale pixels": relative_error(tower(stale.to(dtype)), alone),
            "other image": relative_error(tower(images[1:2]), alone),
        }


def _cast(tower: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """A copy with weights of this type. Its buffers stay precise, as when a model is loaded."""
    copy = deepcopy(tower)
    for weight in copy.parameters():
        weight.data = weight.data.to(dtype)
    return copy
