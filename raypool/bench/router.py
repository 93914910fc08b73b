"""Measures the router alone, and compares it with bare calls to a Ray actor."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import ray
import torch

from raypool.config import Config
from raypool.encoders.actor import Encoder
from raypool.encoders.base import EncoderBackend, Preprocessed
from raypool.encoders.preprocessor import Preprocessor
from raypool.media.decode import Media
from raypool.protocol.encoder import BatchLimits
from raypool.protocol.keys import file_key
from raypool.protocol.media import Encoded, KeyedFile, Layout
from raypool.protocol.pool import ResolvedModel
from raypool.router.actor import RouterActor
from raypool.router.client import RouterClient
from raypool.router.policy.budgets import Budgets
from raypool.runtime.actor import Actor
from raypool.supervisor import cluster
from raypool.supervisor.launcher import ACTOR_OPTIONS

Results = dict[str, list[dict[str, float]]]
_CLIENTS, _SECONDS = 64, 3
_ENTRIES, _ASKED = (1000, 100_000), 1000


class NoOp(EncoderBackend):
    """A backend that does no work, so that the benchmark measures only the pool's own calls."""

    width = 8

    def preprocess(self, media: Media) -> Preprocessed:
        return Preprocessed(None, 1)

    def build(self, model_id: str) -> None:
        self._rows = torch.zeros(1, 8)

    def forward_batch(self, items: Sequence[Any], target_bucket: int | None) -> list[torch.Tensor]:
        return [self._rows] * len(items)


class _FilledRouter(RouterActor):
    async def fill(self, entries: int) -> None:
        """Fill the cache. Each entry that will be read has its own object for Ray to track."""
        objects = [ray.put(None) for _ in range(_ASKED)]
        for number in range(entries):
            rows = (objects[number % _ASKED],)
            self._router.store.rows.put(Encoded(f"{number:064}", Layout(64, bytes(1500)), rows), 0)


class _Bare(Actor):
    async def call(self) -> None:
        pass


def measure_router(runs: int) -> dict[str, Results]:
    with cluster.connected(None, lambda _: None, is_for_pool=False):
        return asyncio.run(_measure(runs))


async def _measure(runs: int) -> dict[str, Results]:
    kinds = (_Bare, Preprocessor, Encoder, _FilledRouter, _FilledRouter)
    bare, preprocessor, encoder, *routers = (ray.remote(**ACTOR_OPTIONS)(k).remote() for k in kinds)
    encoding = {"backend": f"{__name__}:NoOp"}
    config = Config(model="none", encoder=encoding, engine={"args": {"dtype": "float32"}})
    resolved = ResolvedModel(config, "bench", False, NoOp.width, 1, False)
    await asyncio.gather(preprocessor.start.remote(resolved), encoder.start.remote(resolved))
    budgets = Budgets.choose(config, ray.cluster_resources()["object_store_memory"], 4 * NoOp.width)
    for router, entries in zip(routers, _ENTRIES, strict=True):
        await router.start.remote(config, budgets, BatchLimits((), 256), [preprocessor], [encoder])
        await router.fill.remote(entries)
    numbers = count()

    async def hit(client: RouterClient) -> None:
        await client.rows(f"{next(numbers) % _ASKED:064}")

    async def miss(size: int, client: RouterClient) -> None:
        file = str(next(numbers)).encode().ljust(size)
        keyed = KeyedFile(file_key("bench", file), file, size)
        images: Any = await client.prepare([keyed], "layout")
        async for _ in client.start(images, skips_seen=True):
            await client.rows(keyed.key, is_counted=True)

    results: dict[str, Results] = {}

    def record(name: str, figure: str, theirs: float, ours: float) -> None:
        for side, value in (("bare actor", theirs), ("raypool", ours)):
            results.setdefault(name, {}).setdefault(side, []).append({figure: value})

    for _ in range(runs):
        hits = (partial(hit, RouterClient(router)) for router in routers)
        bare_s, *hits_s = await _latencies_s([bare.call.remote, *hits])
        for entries, seconds in zip(_ENTRIES, hits_s, strict=True):
            record(f"hits-{entries}", "latency_s", bare_s, seconds)
    # A small file travels inside the call, and a large one through the object store.
    requests: dict[str, Callable[[RouterClient], Awaitable[None]]] = {"hits": hit}
    requests |= {f"misses-{kb}kB": partial(miss, 1000 * kb) for kb in (10, 200)}
    for name, request in requests.items():
        # Requests on one saturated front end share Ray calls. Requests that each have their own
        # `RouterClient` never do.
        together = [partial(request, RouterClient(routers[-1]))] * _CLIENTS
        apart = [partial(request, RouterClient(routers[-1])) for _ in range(_CLIENTS)]
        for _ in range(runs):
            bare_rate = await _rate([bare.call.remote] * _CLIENTS)
            record(name, "per_second", bare_rate, await _rate(together))
            record(f"{name}-alone", "per_second", bare_rate, await _rate(apart))
    return results


async def _latencies_s(calls: Sequence[Callable[[], Awaitable[Any]]]) -> list[float]:
    """The median latency of each call.

    The calls take short turns, so that a slow spell of the machine affects all of them alike.
    """
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(20):
        for call, its_seconds in zip(calls, seconds, strict=True):
            for _ in range(25):
                began = time.perf_counter()
                await call()
                its_seconds.append(time.perf_counter() - began)
    return [*map(median, seconds)]


async def _rate(clients: Sequence[Callable[[], Awaitable[Any]]]) -> float:
    began, done = time.perf_counter(), count()

    async def repeat(call: Callable[[], Awaitable[Any]]) -> None:
        while time.perf_counter() - began < _SECONDS:
            await call()
            next(done)

    await asyncio.gather(*map(repeat, clients))
    return next(done) / (time.perf_counter() - began)
