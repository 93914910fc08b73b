"""Checks and times what raypool does on a device. docs/gpu.md explains each figure.

python -m raypool.encoders.measure [MODEL] [--dtype bfloat16] [--tiles 1 2 4] [--output FILE]
"""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from raypool.device.graph_runner import default_device
from raypool.encoders.measure.copies import measure_copies, measure_delivery
from raypool.encoders.measure.graphs import measure_bucket, measure_rounding
from raypool.encoders.measure.sharing import Decoder, measure_sharing
from raypool.encoders.measure.towers import Subject, pretrained, random_qwen
from raypool.errors import RaypoolError

Table = list[dict[str, Any]]

_SECTIONS = ("graphs", "rounding", "copies", "sharing")
_QWEN3_8B = Decoder(layers=36, width=4096, qkv_width=6144, mlp_width=12288, vocabulary=151_936)
_TINY = Decoder(layers=2, width=32, qkv_width=48, mlp_width=64, vocabulary=256)


def main() -> None:
    args = _arguments()
    report = {"model": args.model, "dtype": args.dtype, "seconds": args.seconds, **_machine()}
    print(", ".join(f"{name} {value}" for name, value in report.items()), flush=True)
    began, tables = time.monotonic(), []
    try:
        for section, subject, table in _measure(args):
            if args.only or subject.stock:  # otherwise the only table needs no heading
                print(f"\n{section}: {subject.name}")
            print(*_lines(table), sep="\n", flush=True)
            tables.append({"section": section, "image": subject.name, "rows": table})
    except RaypoolError as error:
        report["error"] = str(error)
        sys.exit(str(error))
    finally:  # what was measured before a failure is kept
        if args.output:
            report |= {"took_s": round(time.monotonic() - began), "tables": tables}
            args.output.write_text(json.dumps(report, indent=1, default=asdict) + "\n")


def _arguments() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        "python -m raypool.encoders.measure", description="Check and time a tower on this device."
    )
    parser.add_argument(
        "model",
        nargs="?",
        default="random-8b" if has_gpu else "HuggingFaceTB/SmolVLM-256M-Instruct",
        help="random-8b or random-tiny, which are Qwen3-VL towers that need no download, or a "
        "model that the transformers backend runs (default: %(default)s)",
    )
    parser.add_argument("--dtype", default="bfloat16" if has_gpu else "float32")
    parser.add_argument("--tiles", type=int, nargs="+", help="the buckets, in one-tile images")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_SECTIONS,
        help="the sections to run (default: all for a random tower, else graphs)",
    )
    parser.add_argument("--output", type=Path, help="a file for the figures, as JSON")
    args = parser.parse_args()
    if args.dtype not in ("float32", "float16", "bfloat16"):
        parser.error(f"--dtype is float32, float16 or bfloat16, not {args.dtype}")
    if args.seconds <= 0 or min(args.tiles or [1]) < 1:
        parser.error("--seconds and --tiles must be above 0")
    if args.output and not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    return args


@torch.no_grad()
def _measure(args: argparse.Namespace) -> Iterator[tuple[str, Subject, Table]]:
    torch.manual_seed(0)
    subjects, decoder = _subjects(args.model, args.dtype)
    sections = args.only or (_SECTIONS if subjects[0].stock else ["graphs"])
    for subject in subjects:
        if "rounding" in sections:
            yield "rounding", subject, [*measure_rounding(subject)]
        if set(sections) == {"rounding"}:
            continue
        runner = subject.graphed(args.tiles or subject.batch_sizes)
        if "graphs" in sections:
            rows = [
                measure_bucket(subject, runner, bucket, args.seconds) for bucket in runner.buckets
            ]
            yield "graphs", subject, rows
        if "copies" in sections:
            yield "copies", subject, [*measure_copies(subject, args.seconds)]
            yield "delivery", subject, [measure_delivery(subject, runner, args.seconds)]
        if "sharing" in sections and subject is subjects[0]:
            encode = partial(runner.run, [subject.images(1)], runner.buckets[0])
            loads = measure_sharing(encode, decoder, subject.dtype, 3 * args.seconds)
            yield "sharing", subject, [*loads]


def _subjects(model: str, dtype: str) -> tuple[list[Subject], Decoder]:
    if model == "random-8b":
        # transformers' defaults are those of the 8B model, except for the embeddings' width.
        sizes = {(1920, 1088): (1, 2, 4, 8), (448, 448): (1, 2, 4, 8, 16, 32)}
        return random_qwen({"out_hidden_size": 4096}, sizes, getattr(torch, dtype)), _QWEN3_8B
    if model == "random-tiny":
        widths = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 32}
        shape = {"depth": 2, "num_heads": 2, "deepstack_visual_indexes": [0], **widths}
        return random_qwen(shape, {(128, 64): (1, 2)}, getattr(torch, dtype)), _TINY
    return [pretrained(model, dtype)], _QWEN3_8B


def _machine() -> dict[str, Any]:
    has_gpu = default_device().type == "cuda"
    return {
        "device": torch.cuda.get_device_name() if has_gpu else f"{platform.machine()} CPU",
        "cores": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def _lines(table: Table) -> Iterable[str]:
    def text(value: Any) -> str:
        if value is None or isinstance(value, str | int):
            return "-" if value is None else str(value)
        return f"{float(value):.4g}"

    cells = [[*table[0]], *([*map(text, row.values())] for row in table)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.rjust, row, widths)) for row in cells)


if __name__ == "__main__":
    main()
