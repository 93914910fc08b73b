"""Starts each server once for all the workloads that it can serve, and gathers the figures."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from raypool.bench import report, servers
from raypool.bench.batch_scaling import measure_batch_scaling
from raypool.bench.client import Client
from raypool.bench.overload import measure_overload
from raypool.bench.pictures import photo
from raypool.bench.soak import measure_soak
from raypool.bench.workloads import WORKLOADS
from raypool.config import Config
from raypool.control import cluster
from raypool.errors import ConfigError, RaypoolError, suggestion

NAMES = (*WORKLOADS, "tower", "router")
# raypool alone, on a model that costs next to nothing. They run only if they are named.
_ALONE = {
    "overload": measure_overload,
    "soak": measure_soak,
    "batch-scaling": measure_batch_scaling,
}


class Bench:
    def __init__(self, config: Config, folder: Path, runs: int, quick: bool) -> None:
        plain = {k: v for k, v in config.engine.args.items() if not k.startswith("ssl_")}
        engine = config.engine.model_copy(update={"args": plain})  # both serve HTTP, on loopback
        self._config = config.model_copy(update={"engine": engine})
        self._folder, self._runs, self._quick = folder, runs, quick
        self._results: dict[str, report.Sides] = {}
        self._answers: dict[str, dict[tuple[str, str], list[int]]] = {}
        self._alone: dict[str, report.Figures] = {}
        self._failed: list[str] = []
        self._say = cluster.print_progress()

    def run(self, names: Sequence[str]) -> None:
        for name in set(names) - set(known := (*NAMES, *_ALONE)):
            raise ConfigError(f"no workload is called {name!r}{suggestion(name, known, 0)}")
        self._folder.mkdir(parents=True, exist_ok=True)
        served = [name for name in WORKLOADS if name in names]
        for setup in dict.fromkeys(WORKLOADS[name].setup for name in served):
            sharing = [name for name in served if WORKLOADS[name].setup == setup]
            with self._attempt(", ".join(sharing)):
                self._compare(setup, sharing)
        for name in (name for name in _ALONE if name in names):
            self._say(name)
            with self._attempt(name), TemporaryDirectory() as scratch:
                logs = self._folder / "logs" / name
                self._alone[name] = _ALONE[name](Path(scratch), logs, self._quick)
                self._save()
        if "router" in names:
            from raypool.bench.router import measure_router

            self._say("The router alone")
            self._results |= measure_router(self._runs)
            self._save()
        if "tower" in names:  # last, as it leaves weights in this process
            from raypool.bench.tower import measure_tower

            self._say("The tower alone")
            self._results["tower"] = measure_tower(self._config, self._runs)
            self._save()
        if not (rows := report.rows_of(self._results)) and not self._alone:
            raise RaypoolError(f"no workload ran; the logs are in {self._folder}")
        if rows:
            report.show(rows)
        for name, figures in self._alone.items():
            report.show_figures(name, figures)
        same, asked = self._agreement()
        if asked:
            print(f"{same} of {asked} answers equal stock vLLM's.")
        if self._failed:
            print(f"Did not run: {'; '.join(self._failed)}.")
        print(f"The results are in {self._folder}.")

    def _compare(self, setup: str, names: list[str]) -> None:
        config = self._config
        if setup == "default tiling":
            config = config.model_copy(update={"processor": {}})
        elif setup == "two engines":
            config = config.with_options({"data_parallel_size": 2})
        logs = self._folder / "logs" / setup.replace(" ", "-")
        with servers.stock(config, (), logs / "stock") as urls:
            asyncio.run(self._measure("stock", urls, names))
        with servers.raypool(config, logs / "raypool") as urls:
            asyncio.run(self._measure("raypool", urls, names))
        for name in () if self._quick else names:
            for tuning, flags in WORKLOADS[name].tuned.items():
                system, folder = f"stock, {tuning}", logs / tuning.replace(" ", "-")
                with (
                    self._attempt(f"{name} on {system}"),
                    servers.stock(config, flags, folder) as urls,
                ):
                    asyncio.run(self._measure(system, urls, [name]))

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """Not every workload or flag suits every model and machine. The rest still run."""
        try:
            yield
        except (RaypoolError, aiohttp.ClientError) as error:
            self._say(f"Did not run {what}: {error}")
            self._failed.append(what)
            self._save()

    async def _measure(self, system: str, urls: list[str], names: list[str]) -> None:
        patient = aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(timeout=patient, read_bufsize=1 << 22) as http:
            warming = Client(http, urls)
            for number in range(2):
                shown = [] if names == ["screenshots"] else [photo(f"warming {number}")]
                await warming.ask(f"{number}: Warm up.", *shown, tokens=2)
            for name in names:
                self._say(f"{name} on {system}")
                client = Client(http, urls)
                async with aclosing(WORKLOADS[name].runs(client, self._quick)) as runs:
                    figures = [await anext(runs) for _ in range(self._runs)]
                self._results.setdefault(name, {})[system] = figures
                answers = {(name, question): ids for question, ids in client.answers.items()}
                self._answers.setdefault(system, {}).update(answers)
                self._save()

    def _agreement(self) -> tuple[int, int]:
        theirs, ours = self._answers.get("stock", {}), self._answers.get("raypool", {})
        both = theirs.keys() & ours.keys()
        return sum(theirs[question] == ours[question] for question in both), len(both)

    def _save(self) -> None:
        same, asked = self._agreement()
        about = {"model": self._config.model, "quick": self._quick, "alone": self._alone}
        about |= {"answers_compared": asked, "answers_equal": same, "did_not_run": self._failed}
        report.write(self._folder, report.rows_of(self._results), about)
