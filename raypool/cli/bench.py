"""`raypool bench`, which compares raypool's speed with stock vLLM's."""

from pathlib import Path
from typing import Annotated

import typer

from raypool.cli.dry_run import DryRun, show_dry_run
from raypool.cli.settings import WORDS, Assignments, read_config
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
            help="A YAML config file, or a model's Hugging Face name or folder. Any flags of "
            "`vllm serve` may follow. The default is SmolVLM-256M, with one tile per "
            f"image. On a GPU, try the name {_RANDOM_8B}: a model of Qwen3-VL-8B's shape "
            "with random weights, which needs no download. Without a GPU, try paced-2b, "
            "paced-8b or paced-27b, which simulate an H100's pace for a model of that size.",
            **WORDS,
        ),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help="A workload to run. Repeat the flag for several. By default, all of the first "
            "three groups run. docs/performance.md describes each workload.\n\n"
            f"General: {', '.join(_QUICK)}, screenshots, two-engines, training, rerank, tower, "
            "router.\n\n"
            "Video: clips-again, sliding-window, beside-video, new-clips, long-clip.\n\n"
            "Overhead, on a model with large embeddings and almost no arithmetic (the "
            "hollow model), or on your model if you name one and have a GPU: short-text, "
            "streams, large-body, start, lone-screenshot, seen-screenshot, "
            "beside-screenshots, follow-up, rollouts, agent, forgetful-agent, "
            "new-screenshots.\n\n"
            "On simulated GPUs, by default if you name a paced model: paced-lone, paced-seen, "
            "paced-stream, paced-text, paced-capacity, paced-sharing, paced-rerank, paced-index, "
            "paced-index-no-cache, paced-ocr.\n\n"
            "Run only if named: follow-up-x10, rollouts-x10, agent-x10, "
            "forgetful-agent-x10, new-screenshots-x10, overload, overload-hollow, soak, "
            "soak-hollow, batch-scaling, batch-scaling-hollow, pages-scaling, limits, attach."
        ),
    ] = None,
    runs: Annotated[
        int | None,
        typer.Option(
            min=1,
            show_default="3, or 1 for --quick and --replay",
            help="How many times to measure each workload. The report gives the median.",
        ),
    ] = None,
    quick: Annotated[
        bool,
        typer.Option(
            "--quick",
            help="Send fewer requests. Without --workload, run only these workloads: "
            f"{', '.join(_QUICK)}.",
        ),
    ] = False,
    replay: Annotated[
        Path | None,
        typer.Option(
            help="Send your own requests instead of the built-in workloads. Give a JSON Lines "
            "file in OpenAI's batch format."
        ),
    ] = None,
    goodput: Annotated[
        list[str] | None,
        typer.Option(
            help="With --replay: also report how many requests per second meet this latency "
            "limit, in milliseconds. Give ttft:MS (time to first token), tpot:MS (time "
            "per output token) or e2el:MS (whole request). Repeat the flag for several "
            "limits."
        ),
    ] = None,
    concurrency: Annotated[
        int,
        typer.Option(
            min=1,
            help="With --replay: how many requests are open at once. Ignored if the file gives "
            "each request an arrival time (`arrival_s`).",
        ),
    ] = 16,
    cache_sizes: Annotated[
        bool,
        typer.Option(
            "--cache-sizes",
            help="With --replay: estimate the cache's hit rate at each size and suggest "
            "`cache.max_size`, instead of measuring speed. Starts no server.",
        ),
    ] = False,
    output: Annotated[
        Path,
        typer.Option(help="The folder for the results as JSON, the chart and the servers' logs."),
    ] = Path("bench"),
    assignments: Assignments = None,
    dry_run: DryRun = False,
) -> None:
    """Compare the speed of raypool and stock vLLM on this machine.

    Starts both servers, and sends them the same requests in turn. A run of all the default
    workloads can take over an hour, so try --quick first.
    """
    config = read_config(words or (), context, assignments, _SMOLVLM)
    if replay and (workload or quick):
        raise ConfigError("--replay takes the place of --workload and --quick")
    if not replay and (goodput or cache_sizes):
        raise ConfigError("--goodput and --cache-sizes need --replay FILE")
    if dry_run:
        from raypool.bench.paced import SHAPES

        show_dry_run(config, None, None, reads_model=config.model not in (_RANDOM_8B, *SHAPES))
    if config.model == _RANDOM_8B:
        from raypool.bench.qwen import with_random_8b

        config = with_random_8b(config, output.absolute() / _RANDOM_8B)
    if replay is None:
        from raypool.bench.paced import SHAPES
        from raypool.bench.run import NAMES, Bench
        from raypool.bench.workloads import PACED

        usual = _QUICK if quick else NAMES
        names = workload or ([*PACED] if config.model in SHAPES else usual)
        is_named = config.model != _SMOLVLM["model"]
        return Bench(config, output, runs or (1 if quick else 3), quick, is_named).run(names)
    from raypool.bench.replay import limits_of
    from raypool.bench.traffic import Traffic

    limits_s, traffic = limits_of(goodput or ()), Traffic(replay)
    if cache_sizes:
        from raypool.bench.cache_sizes import size_cache

        return size_cache(traffic, config, output)
    from raypool.bench.replay_run import ReplayBench

    return ReplayBench(traffic, limits_s, concurrency, runs or 1).run(config, output)
