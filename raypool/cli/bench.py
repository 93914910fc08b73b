"""`raypool bench`."""

from pathlib import Path
from typing import Annotated

import typer

from raypool.cli.common import plain_errors
from raypool.cli.settings import WORDS, DryRun, read_config, show_dry_run
from raypool.errors import ConfigError

_SMOLVLM = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor": {"size": {"longest_edge": 512}},
    "engine": {"args": {"max_model_len": 2048}},
}
_RANDOM_8B = "random-8b"
_QUICK = ["interference", "all-new", "text-only", "second-pass"]


def bench(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            help="By default, SmolVLM-256M at one tile an image. "
            f"{_RANDOM_8B} is a model of Qwen3-VL-8B's shape, for a GPU, with no download.",
            **WORDS,
        ),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeatable: {', '.join(_QUICK)}, screenshots, two-engines, training, "
            "tower or router. "
            "With video: clips-again, sliding-window, beside-video, new-clips, long-clip, "
            "beside-video-short-steps or new-clips-short-steps. "
            "On the hollow model, or on a GPU with the model that you name: short-text, streams, "
            "large-body, start, lone-screenshot, seen-screenshot, beside-screenshots, follow-up, "
            "rollouts, agent, forgetful-agent or new-screenshots. Only if named: each of the last "
            "five with -x10 added; overload, soak or batch-scaling, and each of those with "
            "-hollow; pages-scaling; limits."
        ),
    ] = None,
    runs: Annotated[
        int | None, typer.Option(min=1, show_default="3, or 1 for --quick and --replay")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="The first four workloads, with few requests.")
    ] = False,
    replay: Annotated[
        Path | None,
        typer.Option(help="Your own requests, in OpenAI's batch format, in place of workloads."),
    ] = None,
    goodput: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable, for --replay: a limit, as ttft:MS, tpot:MS or e2el:MS."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="For --replay of a file without times: requests at once.")
    ] = 16,
    cache_sizes: Annotated[
        bool,
        typer.Option("--cache-sizes", help="For --replay: start no model, and size the cache."),
    ] = False,
    output: Annotated[Path, typer.Option(help="For the JSON, the chart and logs.")] = Path("bench"),
    dry_run: DryRun = False,
) -> None:
    """Measure stock vLLM and raypool on this machine, taking turns at the same requests."""
    with plain_errors():
        config = read_config(words or (), context, _SMOLVLM)
        if replay and (workload or quick):
            raise ConfigError("--replay takes the place of --workload and --quick")
        if not replay and (goodput or cache_sizes):
            raise ConfigError("--goodput and --cache-sizes need --replay FILE")
        if dry_run:
            show_dry_run(config, None)
        if config.model == _RANDOM_8B:
            from raypool.bench.qwen import with_random_8b

            config = with_random_8b(config, output.absolute() / _RANDOM_8B)
        if replay is None:
            from raypool.bench.run import NAMES, Bench

            names = workload or (_QUICK if quick else NAMES)
            is_named = config.model != _SMOLVLM["model"]
            return Bench(config, output, runs or (1 if quick else 3), quick, is_named).run(names)
        from raypool.bench.replay import limits_of
        from raypool.bench.traffic import Traffic

        limits_s, traffic = limits_of(goodput or ()), Traffic(replay)
        if cache_sizes:
            from raypool.bench.cache_sizes import size_cache

            return size_cache(traffic, config, output)
        from raypool.bench.replay_run import Replay

        return Replay(traffic, limits_s, concurrency, runs or 1).run(config, output)
