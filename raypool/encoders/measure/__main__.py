"""Checks the graph runner against eager, and times both on each rung.

    python -m raypool.encoders.measure [MODEL] [--dtype bfloat16] [--tiles 1 2 4]

It needs only torch and transformers, so it runs from a bare checkout on a GPU machine.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from raypool.device.graph_runner import GraphRunner, default_device
from raypool.encoders.transformers_backend import TransformersBackend
from raypool.errors import GraphError
from raypool.media.rows import compare


def _per_second(work: Callable[[], object], seconds: float) -> float:
    def run() -> None:
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    run()
    count, began = 0, time.perf_counter()
    while not count or time.perf_counter() - began < seconds:
        run()
        count += 1
    return count / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare and time graphed and eager towers.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="bfloat16" if torch.cuda.is_available() else "float32")
    parser.add_argument("--tiles", type=int, nargs="+", help="the rungs, in one-tile images")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each")
    args = parser.parse_args()

    backend = TransformersBackend(args.model, dtype=args.dtype)
    backend.buckets = ()
    backend.build(args.model)
    cost, shape, dtype = backend.runner.tile_cost, backend.tile_shape, getattr(torch, args.dtype)
    buckets = args.tiles and [tiles * cost for tiles in args.tiles]
    runner = GraphRunner(backend.tower, shape, buckets=buckets, dtype=dtype)
    if not runner.buckets:
        sys.exit(f"no graphs: {runner.status.eager_reason}")

    print(f"{args.model}, {args.dtype}, {default_device()}; images of one tile, {cost} rows each")
    print(f"{'rung':>6} {'images':>7} {'error':>9} {'graphed/s':>10} {'eager/s':>10}")
    for rung in runner.buckets:
        images = [torch.randn(1, *shape, dtype=dtype) for _ in range(rung // cost)]
        graphed, eager = (partial(runner.run, images, bucket) for bucket in (rung, None))
        try:
            error = compare(graphed(), eager())
        except GraphError as mismatch:
            sys.exit(f"rung {rung}: {mismatch}")
        rates = (len(images) * _per_second(run, args.seconds) for run in (graphed, eager))
        print(f"{rung:>6} {len(images):>7} {error:>9.1e}", *(f"{rate:>10.2f}" for rate in rates))


if __name__ == "__main__":
    main()
