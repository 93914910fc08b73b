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
        rows = (ray.put(None),)
        for number in range(entries):
            self._rows.put(Encoded(f"{number:064}", Layout(64, bytes(1500)), rows), 0)


class _Bare(Actor):
    async def call(self) -> None:
        pass


def measure_router(runs: int) -> dict[str, Results]:
    with cluster.connected(None, lambda _: None):
        return asyncio.run(_measure(runs))


async def _measure(runs: int) -> dict[str, Results]:
    kinds = (_Bare, _FilledRouter, Preprocessor, Encoder)
    bare, router, preprocessor, encoder = (ray.remote(**ACTOR_OPTIONS)(k).remote() for k in kinds)
    encoding = {"backend": f"{__name__}:NoOp"}
    config = Config(model="none", encoder=encoding, engine={"args": {"dtype": "float32"}})
    resolved = Resolved(config, "bench", False, NoOp.width, 1, False)
    await asyncio.gather(preprocessor.start.remote(resolved), encoder.start.remote(resolved))
    await router.start.remote(config, Ladder((), 256), [preprocessor], [encoder])
    client, numbers = RouterClient(router), count()

    async def hit() -> None:
        await client.encode(await client.prepare([(f"{next(numbers) % 1000:064}", None)]))

    async def miss(size: int) -> None:
        file = str(next(numbers)).encode().ljust(size)
        await client.encode(await client.prepare([(image_key("bench", file), file)]))

    results: dict[str, Results] = {}
    sides: Results
    for entries in (1000, 100_000):
        await router.fill.remote(entries)
        results[f"hits-{entries}"] = sides = {"bare actor": [], "raypool": []}
        for _ in range(runs):
            for side, call in zip(sides.values(), (bare.call.remote, hit), strict=True):
                side.append({"latency_s": await _latency_s(call), "per_second": await _rate(call)})
    for kilobytes in (10, 200):  # a small file travels in the call, and a large one in the store
        results[f"misses-{kilobytes}kB"] = sides = {"bare actor": [], "raypool": []}
        calls = bare.call.remote, partial(miss, 1000 * kilobytes)
        for _ in range(runs):
            for side, call in zip(sides.values(), calls, strict=True):
                side.append({"per_second": await _rate(call)})
    return results


async def _latency_s(call: Callable[[], Awaitable[Any]]) -> float:
    seconds = []
    for _ in range(500):
        began = time.perf_counter()
        await call()
        seconds.append(time.perf_counter() - began)
    return median(seconds)


async def _rate(call: Callable[[], Awaitable[Any]]) -> float:
    began, done = time.perf_counter(), count()

    async def client() -> None:
        while time.perf_counter() - began < _SECONDS:
            await call()
            next(done)

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return next(done) / (time.perf_counter() - began)
