"""Measures raypool's overhead where it cannot help: text requests, large bodies and start-up."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from itertools import count, product

from pybase64 import b64encode_as_string
from pydantic_core import to_json

from raypool.bench.client import Client, Runs, Timing, user
from raypool.bench.costs import held_bytes
from raypool.bench.pictures import marked_jpeg
from raypool.bench.report import Sides
from raypool.bench.servers import Server

_SETTLE_S = 5


async def _throughput(client: Client, name: str, requests: int, tokens: int, clients: int) -> Runs:
    yield {}
    for run in count():
        questions = [(f"{name} {run}.{n}: Tell me a story.",) for n in range(requests)]
        yield {"requests_per_second": await client.per_second(questions, tokens, clients)}


def short_text(client: Client, quick: bool) -> Runs:
    return _throughput(client, "short", 40 if quick else 400, tokens=1, clients=16)


def streams(client: Client, quick: bool) -> Runs:
    return _throughput(client, "stream", 32 if quick else 128, tokens=96, clients=32)


async def large_body(client: Client, quick: bool) -> Runs:
    """Measure a stream's worst gap while the server reads, parses and hashes a body of 100 MB.

    The large request goes only to `/tokenize`, so that it does not change the engine's steps.
    """
    small, largest = _padded(110_000), _padded(62 << 20)  # stock decodes no more than 86 files
    shapes = {"worst_gap_s": [small] * 80, "worst_gap_for_one_file_s": [largest, *[small] * 10]}
    bodies = {name: to_json({"messages": [user("Count.", *each)]}) for name, each in shapes.items()}
    for body in bodies.values():
        await client.tokenize(body)
    yield {}
    while True:
        yield {name: await _worst_gap_s(client, body) for name, body in bodies.items()}


def _padded(nbytes: int) -> str:
    return f"data:image/jpeg;base64,{b64encode_as_string(marked_jpeg(bytes(nbytes)))}"


async def _worst_gap_s(client: Client, body: bytes) -> float:
    timing = Timing()
    stream = asyncio.create_task(client.ask("Count.", tokens=9999, timing=timing))
    while len(timing.tokens_s) < 2 and not stream.done():
        await asyncio.sleep(0.01)
    await client.tokenize(body)
    gap_s = timing.worst_gap_s
    if not stream.cancel():
        stream.result()  # raises if the stream failed
    return gap_s


def measure_start(
    systems: Mapping[str, Callable[[], AbstractContextManager[Server]]], runs: int
) -> Sides:
    sides: Sides = {system: [] for system in systems}
    for _, (system, start) in product(range(runs), systems.items()):
        began = time.monotonic()
        with start() as server:
            waited_s = server.ready_at_s - began
            time.sleep(_SETTLE_S)
            idle_mb = held_bytes(server.family()) / 1e6
        sides[system].append({"until_it_serves_s": waited_s, "idle_memory_mb": idle_mb})
    return sides
