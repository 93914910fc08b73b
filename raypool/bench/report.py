"""Reports a benchmark's medians, spreads and ratios as JSON, as a table and as a chart.

`python -m raypool.bench.report RESULTS.json CHART.png` draws the summary chart of the docs.
"""

import json
import os
import platform
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

_TABLE_WIDTH = 140
_SUMMARY = {
    ("interference", "text_first_token_p95_s"): "Text beside image requests\nfirst token, p95",
    ("screenshots", "first_token_s"): "A screenshot that changed in one place\nfirst token",
    ("follow-up", "time_s"): "A follow-up on 8 screenshots\ntime to answer",
    ("second-pass", "first_token_s"): "A new question on an earlier image\nfirst token",
    ("training", "rollouts_s"): "RL rollouts with a frozen tower\ntime for a step's rollouts",
    ("all-new", "requests_per_second"): "Every image is new\nthroughput",
}
"""The label of each workload and figure that the summary chart shows."""
Sides = dict[str, list[dict[str, float]]]
"""For each system, the figures of each run."""
Figures = list[dict[str, Any]]
"""The table of a workload that measures raypool alone."""


@dataclass(frozen=True)
class Row:
    """One figure of one workload on one system, over all the runs."""

    workload: str
    figure: str
    system: str
    runs: list[float]
    median: float
    raypool_is: float | None
    """How many times better raypool is than this system. `None` if either figure is 0."""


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
                theirs = median(runs)
                pair = (theirs, ours) if figure.endswith(("_s", "_mb")) else (ours, theirs)
                ratio = pair[0] / pair[1] if all(pair) else None
                rows.append(Row(workload, figure, system, runs, theirs, ratio))
    return rows


def write(folder: Path, rows: list[Row], about: dict[str, Any]) -> None:
    import torch  # only here, so that drawing a chart does not load it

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


def summary_chart(rows: list[Row]) -> Figure:
    """Chart the main workloads: raypool against stock's defaults, and against stock at its best."""
    figure = Figure((9, 5.2), layout="constrained")
    axes = figure.subplots()
    for place, shown in enumerate(_SUMMARY):
        ratios = {
            row.system: row.raypool_is
            for row in rows
            if (row.workload, row.figure) == shown and row.system != "raypool" and row.raypool_is
        }
        bars = []
        if "stock" in ratios:
            bars.append((ratios.pop("stock"), "#9ecae1", "against stock's defaults"))
        if ratios:
            bars.append((min(ratios.values()), "#08519c", "against stock at its best (where run)"))
        for number, (ratio, colour, label) in enumerate(bars):
            middle = place + 0.36 * (number - (len(bars) - 1) / 2)
            bar = axes.barh(middle, ratio - 1, 0.34, left=1, color=colour, label=label)
            axes.bar_label(bar, [f"{ratio:.{1 if ratio >= 4 else 2}f}x"], padding=4, weight="bold")
    ticks = 0.5, 1, 2, 4, 8, 16
    axes.set(xscale="log", xlim=(0.5, 22), ylim=(len(_SUMMARY) - 0.5, -0.5))
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(_SUMMARY)), _SUMMARY.values())
    axes.set_title("How many times as fast raypool is as stock vLLM")
    axes.set_xlabel("median of the runs; left of 1x, stock is faster")
    axes.minorticks_off()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.axvline(1, color="black", linewidth=0.8)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    axes.legend(legend.values(), legend.keys(), loc="lower right", frameon=False)
    return figure


def read_rows(results: Path) -> list[Row]:
    """The rows of a JSON file that `write` made."""
    return [Row(**row) for row in json.loads(results.read_text())["results"]]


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


if __name__ == "__main__":
    results_path, chart_path = map(Path, sys.argv[1:])
    summary_chart(read_rows(results_path)).savefig(chart_path, dpi=110)
