"""Sends inputs just below and just above each limit on memory.

It measures how much memory an accepted request takes, and how soon a refused request fails.
"""

import json
import resource
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from raypool.bench import servers
from raypool.bench.limit_trials import Trial, picture_trials, sound_trials
from raypool.bench.qwen import hollow_config, write_omni
from raypool.bench.report import Figures
from raypool.config import Config
from raypool.runtime.processes import own_bytes

_CAP_BYTES = 4 << 30
"""How much memory the preprocessor may allocate beyond what it has at the start."""
_SAMPLE_S = 0.02
_PIECE_BYTES = 1 << 20
_ONE_OF_EACH = {"preprocessor": {"replicas": 1}, "server": {"replicas": 1}}


def measure_limits(scratch: Path, logs: Path, quick: bool) -> Figures:
    """Run every trial at the default limits, on pools with one preprocessor and one front end."""
    seeing = hollow_config(scratch / "hollow", **_ONE_OF_EACH)
    seeing = seeing.with_engine_args(trust_request_mm_kwargs=True)
    write_omni(omni := scratch / "omni")
    hearing = Config(model=str(omni), media={"allowed_paths": [scratch]}, **_ONE_OF_EACH)
    return [
        *_run_all(picture_trials(), seeing, logs / "pictures"),
        *_run_all(sound_trials(scratch), hearing, logs / "sounds"),
    ]


def _run_all(trials: Iterable[Trial], config: Config, logs: Path) -> Figures:
    with (
        # vLLM's own limit would refuse a large clip first, on some models.
        servers.raypool(config, logs, VLLM_MAX_MEDIA_PREPROCESSING_BYTES="0") as server,
        httpx.Client(base_url=server.urls[0], timeout=600, trust_env=False) as http,
    ):
        status = http.get("/v1/pool").json()
        preprocessor = psutil.Process(status["preprocessors"][0]["pid"])
        cap = preprocessor.memory_info().data + _CAP_BYTES
        preprocessor.rlimit(resource.RLIMIT_DATA, (cap, cap))
        front_end = psutil.Process(status["listeners"][0]["pid"])
        gauges = {"preprocessor": _Gauge(preprocessor), "front end": _Gauge(front_end)}
        return [_run(trial, http, gauges) for trial in trials]


class _Gauge:
    """Reads how much more memory a process and its children have than at the start."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._idle_bytes = own_bytes([process, *process.children()])

    def read(self) -> int:
        return own_bytes([self._process, *self._process.children()]) - self._idle_bytes


def _run(trial: Trial, http: httpx.Client, gauges: dict[str, _Gauge]) -> dict[str, Any]:
    """Run one trial. Its time is that of the last refusal, or of the last answer if none is."""

    def send() -> tuple[int, float]:
        headers = {"content-type": "application/json", "content-length": str(len(body))}
        # httpx would copy the rest of a whole body after each write.
        pieces = (body[at : at + _PIECE_BYTES] for at in range(0, len(body), _PIECE_BYTES))
        with http.stream("POST", trial.route, content=pieces, headers=headers) as response:
            for _ in response.iter_raw():
                pass
        return response.status_code, time.monotonic() - began

    body, peaks = json.dumps(trial.body()).encode(), dict.fromkeys(gauges, 0)
    began = time.monotonic()
    with ThreadPoolExecutor(trial.clients) as threads:
        sent = [threads.submit(send) for _ in range(trial.clients)]
        while not all(each.done() for each in sent):
            peaks = {name: max(peaks[name], gauge.read()) for name, gauge in gauges.items()}
            time.sleep(_SAMPLE_S)
    outcomes = sorted(each.result() for each in sent)
    return {
        "limit": trial.limit,
        "input": trial.input,
        "status": ", ".join(dict.fromkeys(str(status) for status, _ in outcomes)),
        "seconds": round(outcomes[-1][1], 1),
        **{f"{name}'s peak, MB": round(peak / 1e6) for name, peak in peaks.items()},
    }
