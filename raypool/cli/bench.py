"""`raypool bench`."""

from pathlib import Path
from typing import Annotated

import typer

from raypool.cli.common import plain_errors
from raypool.config import Config

_SMOLVLM = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor": {"size": {"longest_edge": 512}},
    "engine": {"args": {"max_model_len": 2048}},
}
_QUICK = ["interference", "all-new", "text-only", "second-pass"]


def bench(
    config: Annotated[
        str | None,
        typer.Argument(metavar="CONFIG", help="By default, SmolVLM-256M at one tile an image."),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeatable: {', '.join(_QUICK)}, screenshots, two-engines, tower or router."
        ),
    ] = None,
    runs: Annotated[int | None, typer.Option(min=1, show_default="3, or 1 if quick")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="The first four workloads, with few requests.")
    ] = False,
    output: Annotated[Path, typer.Option(help="For the JSON, the chart and logs.")] = Path("bench"),
) -> None:
    """Measure stock vLLM and raypool in turn on this machine, with the same requests."""
    with plain_errors():
        loaded = Config.load(config or _SMOLVLM)
        from raypool.bench.run import NAMES, Bench

        names = workload or (_QUICK if quick else NAMES)
        Bench(loaded, output, runs or (1 if quick else 3), quick).run(names)
