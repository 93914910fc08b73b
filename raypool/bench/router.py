"""The router alone, against bare Ray actor calls."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import ray
import torch

from raypool import cluster
from raypool.actors.base import Actor
from raypool.actors.encoder import Encoder
from raypool.actors.fleet import ACTOR_OPTIONS
from raypool.actors.preprocessor import Preprocessor
from raypool.actors.router import Router
from raypool.actors.router_client import RouterClient
from raypool.config import Config
from raypool.core.keys import image_key
from raypool.core.ladder import Ladder
from raypool.encoders.base import EncoderBackend, Preprocessed
from raypool.media.decode import Media
from raypool.types import Encoded, Layout, Resolved

Results = dict[str, list[dict[str, float]]]
_CLIENTS, _SECONDS = 64, 3
_ENTRIES, _ASKED = (1000, 100_000), 1000


class NoOp(EncoderBackend):
    width = 8

    def preprocess(self, media: Media) -> Preprocessed:
        return Preprocessed(None, 1)

    def build(self, model_id: str) -> None:
        self._rows = torch.zeros(1, 8)

    def forward_batch(self, items: Sequence[Any], target_bucket: int | None) -> list[torch.Tensor]:
        return [self._rows] * len(items)


class _FilledRouter(Router):
    async def fill(self, entries: int) -> None:
        """Each entry that is asked for has an object of its own, which Ray must track."""
        objects = [ray.put(None) for _ in range(_ASKED)]
        for number in range(entries):
            rows = (objects[number % _ASKED],)
            self._rows.put(Encoded(f"{number:064}", Layout(64, bytes(1500)), rows), 0)


class _Bare(Actor):
    async def call(self) -> None:
        pass


def measure_router(runs: int) -> dict[str, Results]:
    with cluster.connected(None, lambda _: None):
        return asyncio.run(_measure(runs))


async def _measure(runs: int) -> dict[str, Results]:
    kinds = (_Bare, Preprocessor, Encoder, _FilledRouter, _FilledRouter)
    bare, preprocessor, encoder, *routers = (ray.remote(**ACTOR_OPTIONS)(k).remote() for k in kinds)
    encoding = {"backend": f"{__name__}:NoOp"}
    config = Config(model="none", encoder=encoding, engine={"args": {"dtype": "float32"}})
    resolved = Resolved(config, "bench", False, NoOp.width, 1, False)
    await asyncio.gather(preprocessor.start.remote(resolved), encoder.start.remote(resolved))
    for router, entries in zip(routers, _ENTRIES, strict=True):
        await router.start.remote(config, Ladder((), 256), [preprocessor], [encoder])
        await router.fill.remote(entries)
    clients, numbers = [*map(RouterClient, routers)], count()

    async def hit(client: RouterClient) -> None:
        await client.encode(await client.prepare([(f"{next(numbers) % _ASKED:064}", None)]))

    async def miss(client: RouterClient, size: int) -> None:
        file = str(next(numbers)).encode().ljust(size)
        await client.encode(await client.prepare([(image_key("bench", file), file)]))

    results: dict[str, Results] = {}

    def record(name: str, theirs: dict[str, float], ours: dict[str, float]) -> None:
        for side, figures in (("bare actor", theirs), ("raypool", ours)):
            results.setdefault(name, {}).setdefault(side, []).append(figures)

    calls = [bare.call.remote, *(partial(hit, client) for client in clients)]
    for _ in range(runs):
        timed = zip(calls, await _latencies_s(calls), strict=True)
        baseline, *hits = [{"latency_s": s, "per_second": await _rate(call)} for call, s in timed]
        for entries, figures in zip(_ENTRIES, hits, strict=True):
            record(f"hits-{entries}", baseline, figures)
    for kilobytes in (10, 200):  # a small file travels in the call, and a large one in the store
        for _ in range(runs):
            pair = bare.call.remote, partial(miss, clients[-1], 1000 * kilobytes)
            record(f"misses-{kilobytes}kB", *[{"per_second": await _rate(call)} for call in pair])
    return results


async def _latencies_s(calls: Sequence[Callable[[], Awaitable[Any]]]) -> list[float]:
    """They take short turns, so that a slow spell of the machine falls on all alike."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(20):
        for call, its_seconds in zip(calls, seconds, strict=True):
            for _ in range(25):
                began = time.perf_counter()
                await call()
                its_seconds.append(time.perf_counter() - began)
    return [*map(median, seconds)]


async def _rate(call: Callable[[], Awaitable[Any]]) -> float:
    began, done = time.perf_counter(), count()

    async def client() -> None:
        while time.perf_counter() - began < _SECONDS:
            await call()
            next(done)

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return next(done) / (time.perf_counter() - began)
