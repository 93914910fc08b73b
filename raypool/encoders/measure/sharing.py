"""Measures how much a tower and a decode-like load on one device slow each other down."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from raypool.device.graph_runner import GraphRunner, default_device
from raypool.encoders.measure.timing import synchronize
from raypool.errors import GraphError

_STREAMS = 32
_IMAGES_PER_S = 4
# Layers share a few sets of weights. Each set is far larger than a GPU's cache, so a step reads as
# much memory as it would with distinct weights.
_DISTINCT_LAYERS = 4
_LEAD_S = 0.1


@dataclass(frozen=True)
class Decoder:
    """The sizes of the matrix products in a language model's decode step, without attention."""

    layers: int
    width: int
    qkv_width: int
    mlp_width: int
    vocabulary: int


def measure_sharing(
    encode: Callable[[], object], decoder: Decoder, dtype: torch.dtype, seconds: float
) -> Iterator[dict[str, Any]]:
    """Time decode steps and `encode`, which encodes one image, alone and together.

    Together, they run in one loop, as in stock vLLM, and in two processes, as in raypool.
    """

    def soon() -> tuple[float, float]:
        begin = time.monotonic() + _LEAD_S  # a clock that all processes share
        return begin, begin + seconds

    with ProcessPoolExecutor(1, get_context("spawn")) as engine:

        def apart(every_s: float) -> dict[str, float]:
            steps = engine.submit(_decode, decoder, dtype, *(window := soon()))
            return _loop(*window, encode=encode, every_s=every_s) | steps.result()

        engine.submit(_decode, decoder, dtype, 0, 0).result()  # builds the decoder there
        step, every_s, paced = _step(decoder, dtype), 1 / _IMAGES_PER_S, f"{_IMAGES_PER_S} images/s"
        loads = {
            "decoding alone": _loop(*soon(), step),
            "the tower alone": _loop(*soon(), encode=encode),
            f"{paced}, one loop": _loop(*soon(), step, encode, every_s),
            f"{paced}, two processes": apart(every_s),
            "a busy tower, one loop": _loop(*soon(), step, encode),
            "a busy tower, two processes": apart(0),
        }
    _step.cache_clear()
    columns = {**loads["decoding alone"], **loads["the tower alone"]}
    for load, figures in loads.items():
        yield {"load": load, **dict.fromkeys(columns), **figures}


def _loop(
    begin: float,
    end: float,
    step: Callable[[], object] | None = None,
    encode: Callable[[], object] | None = None,
    every_s: float = 0,
) -> dict[str, float]:
    """Decode without a pause, and encode an image before a step whenever one is due."""
    time.sleep(max(0, begin - time.monotonic()))
    images: list[float] = []
    ticks = [begin := time.monotonic()]
    while (now := time.monotonic()) < end or not (images or ticks[1:]):
        due = begin + len(images) * every_s
        if encode is not None and now >= due:
            encode()
            synchronize()
            images.append(time.monotonic() - now)
        if step is not None:
            step()
            synchronize()  # as an engine reads each step's tokens
            ticks.append(time.monotonic())
        else:
            time.sleep(max(0, due - time.monotonic()))

    figures = {}
    if len(gaps_ms := 1e3 * np.diff(ticks)):
        figures["steps/s"] = len(gaps_ms) / (now - begin)
        for name, percentile in {"gap p50 ms": 50, "gap p99 ms": 99, "worst gap ms": 100}.items():
            figures[name] = float(np.percentile(gaps_ms, percentile))
    if images:
        figures["images/s"] = len(images) / (now - begin)
        figures["image p50 ms"] = 1e3 * float(np.median(images))
    return figures


def _decode(decoder: Decoder, dtype: torch.dtype, begin: float, end: float) -> dict[str, float]:
    """Run the decode loop. This is called in the second process, which plays the engine."""
    return _loop(begin, end, _step(decoder, dtype))


@cache
def _step(decoder: Decoder, dtype: torch.dtype) -> Callable[[], object]:
    """Return a function that runs one decode step. On a GPU it is a graph, as in an engine."""
    width, device = decoder.width, default_device()

    def weight(outputs: int, inputs: int = width) -> Tensor:
        return torch.randn(outputs, inputs, dtype=dtype, device=device).div_(inputs**0.5)

    mlp = decoder.mlp_width
    layers = [
        (weight(decoder.qkv_width), weight(width), weight(2 * mlp), weight(width, mlp))
        for _ in range(_DISTINCT_LAYERS)
    ]
    head = weight(decoder.vocabulary)

    def forward(states: Tensor) -> Tensor:
        for index in range(decoder.layers):
            qkv, out, gate_up, down = layers[index % len(layers)]
            states = states + linear(linear(rms_norm(states, [width]), qkv)[..., :width], out)
            gate, up = linear(rms_norm(states, [width]), gate_up).chunk(2, dim=-1)
            states = states + linear(silu(gate) * up, down)
        return linear(rms_norm(states, [width]), head)

    states = torch.randn(1, _STREAMS, width, dtype=dtype, device=device)
    buckets = [_STREAMS] if states.is_cuda else []
    runner = GraphRunner(forward, states.shape[1:], buckets=buckets, dtype=dtype)
    if runner.buckets != buckets:
        raise GraphError(f"no graph of the decode step: {runner.status.eager_reason}")
    return lambda: runner.run([states], _STREAMS)
