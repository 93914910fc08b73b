"""Starts each server once for all the workloads that it can serve, and gathers the figures."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, closing, contextmanager
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import httpx
import torch

from raypool.bench import costs, report, servers
from raypool.bench.attach import measure_attach
from raypool.bench.batch_scaling import (
    measure_batch_scaling,
    measure_hollow_batch_scaling,
    measure_pages_scaling,
)
from raypool.bench.client import Client, Task, session
from raypool.bench.host import measure_start
from raypool.bench.limits import measure_limits
from raypool.bench.overload import measure_hollow_overload, measure_overload
from raypool.bench.paced import SHAPES, Pace, paced_config
from raypool.bench.pictures import photo
from raypool.bench.qwen import hollow_config
from raypool.bench.retrieval import RERANKER_ARGS, smolvlm_reranker
from raypool.bench.soak import measure_hollow_soak, measure_soak
from raypool.bench.training import training_config
from raypool.bench.videos import video_config
from raypool.bench.workloads import PACED, TENFOLD, WORKLOADS, Paced, Setup
from raypool.config import Config
from raypool.errors import ConfigError, RaypoolError, suggestion
from raypool.supervisor import cluster

NAMES = (*(name for name in WORKLOADS if name not in TENFOLD | PACED), "start", "tower", "router")
# These workloads run raypool alone, on the cheap or the hollow model, and only if they are named.
_ALONE = {
    "overload": measure_overload,
    "soak": measure_soak,
    "limits": measure_limits,
    "attach": measure_attach,
    "batch-scaling": measure_batch_scaling,
    "pages-scaling": measure_pages_scaling,
    "overload-hollow": measure_hollow_overload,
    "soak-hollow": measure_hollow_soak,
    "batch-scaling-hollow": measure_hollow_batch_scaling,
}
_PACED_ARGS: dict[Task, dict[str, Any]] = {
    "generate": {},
    "embed": {"runner": "pooling"},
    "classify": RERANKER_ARGS
    | {"hf_overrides": {"classifier_from_token": ["n", "y"], "method": "from_2_way_softmax"}},
}


class Bench:
    """Runs the workloads of one `raypool bench` command, and writes their results."""

    def __init__(
        self, config: Config, folder: Path, runs: int, quick: bool, is_model_named: bool = False
    ) -> None:
        self._config = servers.without_tls(config)
        self._has_stand_ins = not (is_model_named and torch.cuda.device_count())
        """Whether to use the hollow and video models. They are not used if the user named a model
        and there is a GPU to run it."""
        self._folder, self._runs, self._quick = folder, runs, quick
        self._results: dict[str, report.Sides] = {}
        self._answers: dict[str, dict[tuple[str, str], list[int]]] = {}
        self._alone: dict[str, report.Figures] = {}
        self._costs: report.Figures = []
        self._failed: list[str] = []
        self._say = cluster.print_progress()

    def run(self, names: Sequence[str]) -> None:
        for name in set(names) - set(known := (*NAMES, *TENFOLD, *PACED, *_ALONE)):
            raise ConfigError(f"no workload is called {name!r}{suggestion(name, known, 0)}")
        if self._config.model in SHAPES and (others := set(names) - PACED.keys()):
            raise ConfigError(
                f"{self._config.model} runs only {', '.join(PACED)}, not {min(others)}"
            )
        if PACED.keys() & names and torch.cuda.device_count():
            raise ConfigError("the paced model is for a machine without a GPU; try random-8b")
        self._folder.mkdir(parents=True, exist_ok=True)
        for (setup, _), sharing in self._by_servers(names).items():
            with self._attempt(", ".join(sharing)):
                self._compare(setup, sharing)
        for name in (name for name in _ALONE if name in names):
            self._say(name)
            with self._attempt(name), TemporaryDirectory() as scratch:
                logs = self._folder / "logs" / name
                self._alone[name] = _ALONE[name](Path(scratch), logs, self._quick)
        if "start" in names:
            self._say("Starting each in turn")
            with self._attempt("start"):
                config, logs = self._config_for("hollow"), self._folder / "logs"
                systems = {
                    "stock": lambda: servers.stock(config, (), logs / "start" / "stock"),
                    "raypool": lambda: servers.raypool(config, logs / "start" / "raypool"),
                }
                self._results["start"] = measure_start(systems, self._runs)
        if "router" in names:
            from raypool.bench.router import measure_router

            self._say("The router alone")
            with self._attempt("router"):
                self._results |= measure_router(self._runs)
        if "tower" in names:  # last, because it leaves the weights loaded in this process
            from raypool.bench.tower import measure_tower

            self._say("The tower alone")
            with self._attempt("tower"):
                self._results["tower"] = measure_tower(self._config, self._runs)
        if not (rows := report.rows_of(self._results)) and not self._alone:
            raise RaypoolError(f"no workload ran; the logs are in {self._folder}")
        if rows:
            report.show(rows)
        for title, columns in costs.TABLES.items() if self._costs else ():
            shown = "workload", "system", *columns
            report.show_figures(title, [{c: row.get(c) for c in shown} for row in self._costs])
        for name, figures in self._alone.items():
            report.show_figures(name, figures)
        same, asked = self._agreement()
        if asked:
            print(f"{same} of {asked} answers equal stock vLLM's.")
        if self._failed:
            print(f"Did not run: {'; '.join(self._failed)}.")
        print(f"The results are in {self._folder}.")

    def _by_servers(self, names: Sequence[str]) -> dict[tuple[Setup, tuple[str, ...]], list[str]]:
        """Group workloads that need the same servers. More of them at once would not fit."""
        groups: dict[tuple[Setup, tuple[str, ...]], list[str]] = {}
        for name in (name for name in WORKLOADS if name in names):
            key = self._setup_of(name), tuple(WORKLOADS[name].tuned_beside)
            groups.setdefault(key, []).append(name)
        return groups

    def _setup_of(self, name: str) -> Setup:
        setup = WORKLOADS[name].setup
        is_stand_in = setup in ("hollow", "video")
        return "as configured" if is_stand_in and not self._has_stand_ins else setup

    def _config_for(self, setup: Setup) -> Config:
        config, folder = self._config, self._folder.absolute()
        match setup:
            case Paced(name, _, encoder_cache_size, task):
                is_named = config.model in SHAPES
                args = {
                    "encoder_cache_size": encoder_cache_size,
                    **_PACED_ARGS[task],
                    **(config.engine.args if is_named else {}),
                }
                return paced_config(
                    folder / servers.slug(f"paced {name}"), self._pace(setup), **args
                )
            case "default tiling":
                return config.model_copy(update={"processor": {}})
            case "two engines":
                return config.with_options({"data_parallel_size": 2})
            case "training":
                return training_config(config)
            case "reranker":
                return smolvlm_reranker(folder / "reranker")
            case "hollow" if self._has_stand_ins:
                return hollow_config(folder / "hollow")
            case "video" if self._has_stand_ins:
                return video_config(folder / "video")
        return config

    def _pace(self, setup: Paced) -> Pace:
        return Pace(SHAPES.get(self._config.model) or SHAPES[setup.shape], setup.machine)

    def _compare(self, setup: Setup, names: list[str]) -> None:
        title, replicas = (
            (setup.name, setup.machine.gpus) if isinstance(setup, Paced) else (setup, None)
        )
        beside = WORKLOADS[names[0]].tuned_beside
        config = self._config_for(setup)
        logs = self._folder / "logs" / servers.slug(" beside ".join((title, *beside)))
        with closing(servers.compared(config, logs, beside, replicas)) as groups:
            for systems in groups:
                asyncio.run(self._measure(systems, names))
        for name in () if self._quick else names:
            for tuning, flags in WORKLOADS[name].tuned.items():
                system, folder = f"stock, {tuning}", logs / servers.slug(tuning)
                with (
                    self._attempt(f"{name} on {system}"),
                    servers.stock(config, flags, folder) as server,
                ):
                    asyncio.run(self._measure({system: server}, [name]))

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """Run the block, and save the results.

        A failure is only reported, since not every workload suits every model and machine.
        """
        try:
            yield
        except (RaypoolError, aiohttp.ClientError, httpx.TransportError) as error:
            self._say(f"Did not run {what}: {error}")
            self._failed.append(what)
        self._save()

    async def _measure(self, systems: Mapping[str, servers.Server], names: list[str]) -> None:
        async with session() as http:
            for server, number in product(systems.values(), range(2)):
                shown = [] if names == ["screenshots"] else [photo(f"warming {number}")]
                task = WORKLOADS[names[0]].task
                await Client(http, server.urls).warm_up(task, f"{number}: Warm up.", *shown)
            for name in names:
                self._say(f"{name} on {' and '.join(systems)}")
                await self._take_turns(name, systems, http)
                self._save()

    async def _take_turns(
        self, name: str, systems: Mapping[str, servers.Server], http: aiohttp.ClientSession
    ) -> None:
        """Run one workload. The systems alternate run by run, as a machine's speed drifts."""
        pace = self._pace(setup) if isinstance(setup := WORKLOADS[name].setup, Paced) else None
        capacity = pace.screenshots_per_s if pace else None
        clients = {s: Client(http, server.urls, s, capacity) for s, server in systems.items()}
        figures: report.Sides = {system: [] for system in systems}
        spent: report.Sides = {system: [] for system in systems}
        async with AsyncExitStack() as stack:
            runs = {s: WORKLOADS[name].runs(client, self._quick) for s, client in clients.items()}
            for each in runs.values():
                await anext(await stack.enter_async_context(aclosing(each)))
            for _, (system, server) in product(range(self._runs), systems.items()):
                with servers.suspended(each for each in systems.values() if each is not server):
                    await asyncio.sleep(servers.WAKE_S)
                    before = clients[system].done.copy()
                    with costs.measured(server, clients[system]) as cost:
                        figures[system].append(run := await anext(runs[system]))
                if unit := WORKLOADS[name].host_time_for:
                    done = clients[system].done[unit] - before[unit]
                    run[f"host_time_for_a_{unit}_s"] = costs.outside_the_core_s(cost) / done
                spent[system].append(cost)
            await asyncio.sleep(servers.WAKE_S)
        title = f"{name} (simulated)" if pace else name
        self._results.setdefault(title, {}).update(figures)
        for system, client in clients.items():
            if not pace:  # whose answers mean nothing
                answers = {(name, question): ids for question, ids in client.answers.items()}
                self._answers.setdefault(system, {}).update(answers)
            medians = {k: median(run[k] for run in spent[system]) for k in spent[system][0]}
            self._costs.append({"workload": title, "system": system, **medians})

    def _agreement(self) -> tuple[int, int]:
        """How many of raypool's answers equal stock's, and how many were compared."""
        theirs, ours = self._answers.get("stock", {}), self._answers.get("raypool", {})
        both = theirs.keys() & ours.keys()
        return sum(theirs[question] == ours[question] for question in both), len(both)

    def _save(self) -> None:
        same, asked = self._agreement()
        about = {"model": self._config.model, "quick": self._quick, "alone": self._alone}
        about["costs"] = self._costs
        about |= {"answers_compared": asked, "answers_equal": same, "did_not_run": self._failed}
        report.write(self._folder, report.rows_of(self._results), about)
