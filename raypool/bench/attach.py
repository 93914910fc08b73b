"""Measures what it costs a new process to call a running pool, by `Client` and by `Pool.attach`."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

import ray

from raypool import Client, Pool
from raypool.bench.cheap import cheap_config, question
from raypool.bench.report import Figures

_WAYS = ("Client", "Pool.attach")
_PROGRAM = """
import time
began = time.monotonic()
import json, operator, sys
import psutil, raypool

way, address, request = sys.argv[1:]
with operator.attrgetter(way)(raypool)(address=address) as caller:
    figures = {"attached_s": time.monotonic() - began}
    caller.chat(**json.loads(request))
    figures["first_answer_s"] = time.monotonic() - began
    print(json.dumps(figures | {"resident_mb": psutil.Process().memory_info().rss / 1e6}))
"""


def measure_attach(scratch: Path, logs: Path, quick: bool) -> Figures:
    with Pool(cheap_config(scratch, {})), Client() as client:
        client.stats()  # which starts the gateway
        address = ray.get_runtime_context().gcs_address
        runs = [{way: _attach(way, address) for way in _WAYS} for _ in range(1 if quick else 5)]
    return [
        {"way": way} | {name: median(run[way][name] for run in runs) for name in runs[0][way]}
        for way in _WAYS
    ]


def _attach(way: str, address: str) -> dict[str, float]:
    command = [sys.executable, "-c", _PROGRAM, way, address, json.dumps(question(b"image"))]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])
