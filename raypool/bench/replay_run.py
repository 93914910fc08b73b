"""`raypool bench --replay`: the same requests on stock vLLM and on raypool, from empty caches."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from raypool.bench import report, servers
from raypool.bench.client import Client, session
from raypool.bench.pictures import photo
from raypool.bench.replay import replay, reuse_of, speed_of
from raypool.bench.traffic import Traffic
from raypool.config import Config
from raypool.errors import RaypoolError
from raypool.supervisor.cluster import print_progress


@dataclass
class ReplayBench:
    """Replays a user's requests on stock vLLM and on raypool, and reports their speed and reuse."""

    traffic: Traffic
    limits_s: Mapping[str, float]
    concurrency: int
    runs: int
    _speed: report.Sides = field(default_factory=lambda: defaultdict(list))
    _reuse: report.Figures = field(default_factory=list)

    def run(self, config: Config, folder: Path) -> None:
        say, config = print_progress(), config.with_engine_args(enable_prompt_tokens_details=True)
        for run in range(1, self.runs + 1):
            # Each run starts new servers, because a pool remembers its items' layouts even after a
            # cache reset.
            say("Starting the servers")
            with closing(servers.compared(servers.without_tls(config), folder / "logs")) as groups:
                for systems in groups:
                    for system, server in systems.items():
                        say(f"Run {run} of {len(self.traffic):,} requests on {system}")
                        with servers.suspended(s for s in systems.values() if s is not server):
                            time.sleep(servers.WAKE_S)
                            self._measure(system, server, run)
        rows = report.rows_of({"replay": self._speed})
        about = {"model": config.model, "limits_s": self.limits_s, "reuse": self._reuse}
        report.write(folder, rows, about)
        report.show(rows)
        report.show_figures("What was reused", self._reuse)
        print(f"The results are in {folder}.")

    def _measure(self, system: str, server: servers.Server, run: int) -> None:
        asyncio.run(_warm_up(server))
        outcomes, seconds = asyncio.run(replay(self.traffic, server.urls, self.concurrency))
        if failed := [outcome for outcome in outcomes if outcome.error]:
            first = f"line {failed[0].line} with {failed[0].error}"
            if len(failed) == len(outcomes):
                raise RaypoolError(f"every request failed on {system}, such as {first}")
            print(f"{len(failed):,} requests failed on {system}, such as {first}")
        self._speed[system].append(speed_of(outcomes, seconds, self.limits_s))
        self._reuse.append({"system": system, "run": run, **reuse_of(outcomes)})


async def _warm_up(server: servers.Server) -> None:
    async with session() as http:
        for url in server.urls:
            await Client(http, [url]).ask("Warm up.", photo("warming"), tokens=2)
