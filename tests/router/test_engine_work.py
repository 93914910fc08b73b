"""The router's side of an engine's own tower, on Ray, with an engine that only tells its news."""

import asyncio
from contextlib import aclosing

import pytest
import ray

from raypool import Config
from raypool.protocol.encoder import BatchLimits
from raypool.protocol.engine import BegunItem, EngineLoad, EngineNews, Offer
from raypool.protocol.media import Layout, Prepared
from raypool.router import engine_work
from raypool.router.policy.affinity import Affinity
from raypool.router.policy.budgets import Budgets
from raypool.router.router import Router
from raypool.router.workers import Workers

TOKENS, TOWER_S, TRIP_S = 2040, 0.04, 0.02


class Silent:
    """An engine or an encoder that never finishes an item."""

    def __init__(self):
        self._news = asyncio.Queue()

    async def tell(self, news):
        self._news.put_nowait(news)

    async def news(self, is_first):
        return await self._news.get()

    async def withdraw(self, key, claim):
        pass

    async def take_rows(self, ticket):
        await asyncio.Event().wait()

    async def encode(self, *args):
        await asyncio.Event().wait()


class Rig:
    def __init__(self):
        self.engine, self.encoder = (ray.remote(Silent).remote() for _ in range(2))
        config, limits = Config(model="any"), BatchLimits((), TOKENS)
        budgets = Budgets.choose(config, 1 << 30, row_bytes=1)
        self.workers = Workers(config, budgets, limits, [], [], Affinity())
        self.workers.set_actors([], [self.encoder], {}, {0: self.engine})
        self.router, self.requests = Router(config, budgets, self.workers), []
        for _ in range(2):
            self.workers.meter.rate.add(TOKENS, TOWER_S)
            self.workers.meter.trips.add(TRIP_S, TOKENS)

    async def side(self, key):
        """Start a request with one screenshot, and return who is to encode that."""
        self.requests.append(request := self.router.start([item(key)], True, Offer(0, 1), 0))
        return "engine" if (await anext(request)).claims else "encoder"

    async def tell(self, interactive_for_s=0, begun=()):
        await self.engine.tell.remote(EngineNews(EngineLoad(0, 0, interactive_for_s), [*begun]))


def item(key):
    return Prepared(key, Layout(TOKENS), ray.put(None))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
async def rig(local_ray):
    yield (rig := Rig())
    for request in rig.requests:
        await request.aclose()
    rig.workers.set_actors([], [], {}, {})
    for actor in (rig.engine, rig.encoder):
        ray.kill(actor)


async def test_an_idle_engine_encodes_all_but_the_items_that_time_the_trip(rig):
    sides = []
    for number in range(33):
        sides.append(await rig.side(str(number)))
        await rig.requests[-1].aclose()
    assert sides == ["engine"] * 32 + ["encoder"]


async def test_an_engine_with_streams_encodes_only_once_the_encoders_queue_is_long(rig):
    await rig.tell(interactive_for_s=600)
    await until(lambda: rig.workers.engines.is_interactive(0))
    sides = [await rig.side(str(number)) for number in range(12)]
    assert sides[:8] == ["encoder"] * 8 and "engine" in sides


@pytest.mark.parametrize("fault", ["dies", "freezes"])
async def test_an_encoder_takes_over_a_begun_item_if_its_engine(rig, fault, monkeypatch):
    monkeypatch.setattr(engine_work, "_PATIENCE_S", 600 if fault == "dies" else 2)
    assert await rig.side("key") == "engine"
    await rig.tell(begun=[BegunItem(0, "key", Layout(TOKENS))])
    await until(lambda: rig.workers.engines.claimant("key") is None)

    async with aclosing(rig.router.start([item("key")], False, None, 0)) as other:
        await anext(other)
        if fault == "dies":
            await asyncio.sleep(0.1)
            assert not rig.workers.encoding.in_flight
            ray.kill(rig.engine)
        await until(lambda: "key" in rig.workers.encoding.in_flight)
