"""Medians, spreads and ratios: as JSON, as a table and as a chart."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

_TABLE_WIDTH = 140
Sides = dict[str, list[dict[str, float]]]
"""For each system, the figures of each run."""
Figures = list[dict[str, Any]]
"""A table, from a workload that has nothing to compare raypool with."""


@dataclass(frozen=True)
class Row:
    workload: str
    figure: str
    system: str
    runs: list[float]
    median: float
    raypool_is: float | None
    """How many times better than this system raypool is, unless either figure is 0."""


def rows_of(results: dict[str, Sides]) -> list[Row]:
    rows = []
    for workload, sides in results.items():
        runs_of_all = [run for runs in sides.values() for run in runs]
        for figure in sides["raypool"][0] if "raypool" in sides else ():
            if not all(figure in run for run in runs_of_all):
                continue
            values = {system: [run[figure] for run in runs] for system, runs in sides.items()}
            ours = median(values["raypool"])
            for system, runs in values.items():
                pair = (
                    (median(runs), ours) if figure.endswith(("_s", "_mb")) else (ours, median(runs))
                )
                ratio = pair[0] / pair[1] if all(pair) else None
                rows.append(Row(workload, figure, system, runs, median(runs), ratio))
    return rows


def write(folder: Path, rows: list[Row], about: dict[str, Any]) -> None:
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    machine = {"cores": len(os.sched_getaffinity(0)), "cpu": platform.machine(), "gpus": gpus}
    machine["versions"] = {name: version(name) for name in ("raypool", "vllm", "ray", "torch")}
    whole = about | {"machine": machine, "results": [*map(asdict, rows)]}
    (folder / "results.json").write_text(json.dumps(whole, indent=1) + "\n")
    if rows:
        chart(rows).savefig(folder / "chart.png", dpi=110)


def chart(rows: list[Row]) -> Figure:
    others = [row for row in rows if row.system != "raypool" and "share" not in row.figure]
    others = [row for row in others if row.raypool_is]
    figure = Figure((9, 1 + 0.32 * len(others)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.workload}, {row.figure.replace('_', ' ')}; vs {row.system}" for row in others]
    gains = [(row.raypool_is or 1) - 1 for row in others]
    bars = axes.barh(labels, gains, left=1, color=["C0" if gain >= 0 else "C1" for gain in gains])
    axes.bar_label(bars, [f" {row.raypool_is:.2f}x " for row in others])
    axes.set(xscale="log", xlabel="how many times better raypool is (median of the runs)")
    axes.use_sticky_edges = False
    axes.margins(x=0.2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    return figure


def show(rows: list[Row]) -> None:
    headers = "workload", "figure", "system", "median", "least to most", "raypool is"
    table = Table(*headers, box=None)
    for row in rows:
        spread = f"{min(row.runs):.4g} to {max(row.runs):.4g}"
        ratio = f"{row.raypool_is:.2f}x" if row.raypool_is and row.system != "raypool" else ""
        table.add_row(row.workload, row.figure, row.system, f"{row.median:.4g}", spread, ratio)
    Console(width=_TABLE_WIDTH).print(table)  # or a narrow terminal would cut figures short


def show_figures(name: str, figures: Figures) -> None:
    columns = [*dict.fromkeys(column for row in figures for column in row)]
    table = Table(
        *(column.replace("_", " ") for column in columns), title=name, box=None, pad_edge=False
    )
    for row in figures:
        cells = (row.get(column) for column in columns)
        table.add_row(
            *(f"{c:.4g}" if isinstance(c, float) else "" if c is None else str(c) for c in cells)
        )
    Console(width=_TABLE_WIDTH).print(table)
