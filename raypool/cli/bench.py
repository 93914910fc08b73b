"""`raypool bench`."""

from pathlib import Path
from typing import Annotated

import typer

from raypool.cli.common import plain_errors
from raypool.cli.settings import WORDS, DryRun, read_config, show_dry_run

_SMOLVLM = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor": {"size": {"longest_edge": 512}},
    "engine": {"args": {"max_model_len": 2048}},
}
_QUICK = ["interference", "all-new", "text-only", "second-pass"]


def bench(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(help="By default, SmolVLM-256M at one tile an image.", **WORDS),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeatable: {', '.join(_QUICK)}, screenshots, two-engines, tower or router. "
            "On the hollow model: follow-up, rollouts, agent, forgetful-agent or new-screenshots. "
            "Only if named: each of those five with -x10 added; overload, soak or batch-scaling, "
            "and each of those with -hollow added."
        ),
    ] = None,
    runs: Annotated[int | None, typer.Option(min=1, show_default="3, or 1 if quick")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="The first four workloads, with few requests.")
    ] = False,
    output: Annotated[Path, typer.Option(help="For the JSON, the chart and logs.")] = Path("bench"),
    dry_run: DryRun = False,
) -> None:
    """Measure stock vLLM and raypool on this machine, taking turns at the same requests."""
    with plain_errors():
        config = read_config(words or (), context, _SMOLVLM)
        if dry_run:
            show_dry_run(config, None)
        from raypool.bench.run import NAMES, Bench

        names = workload or (_QUICK if quick else NAMES)
        Bench(config, output, runs or (1 if quick else 3), quick).run(names)
