"""Calls made together, to an actor on Ray."""

import asyncio

import pytest
import ray

from raypool import BadRequestError, RaypoolError
from raypool.actors.bundles import Bundler, TakesBundles
from raypool.errors import LostError


class Callee(TakesBundles):
    def __init__(self):
        super().__init__()
        self._sizes, self._waiting, self._gate = [], set(), asyncio.Event()

    async def bundle(self, calls):
        self._sizes.append(len(calls))
        async for results in super().bundle(calls):
            yield results

    async def echo(self, value):
        return value

    async def fail(self, error):
        raise error

    async def wait(self, name):
        self._waiting.add(name)
        try:
            await self._gate.wait()
            return name
        finally:
            self._waiting.remove(name)

    async def until_waiting(self, names):
        async with asyncio.timeout(30):
            while self._waiting != names:
                await asyncio.sleep(0.01)

    async def release(self):
        self._gate.set()

    async def sizes(self):
        return self._sizes


@pytest.fixture
def callee(local_ray):
    return ray.remote(Callee).remote()


@pytest.fixture
def call(callee):
    return Bundler(callee, "router").call


async def test_calls_of_one_turn_share_bundles_and_a_lone_call_needs_none(callee, call):
    assert await asyncio.gather(*(call("echo", n) for n in range(100))) == [*range(100)]
    assert await call("echo", None) is None
    assert sorted(await callee.sizes.remote()) == [36, 64]


async def test_a_slow_or_failing_call_holds_up_no_other(callee, call):
    slow = asyncio.create_task(call("wait", "slow"))
    others = call("fail", BadRequestError("no")), call("fail", KeyError("k")), call("echo", 1)
    refused, failed, answered = await asyncio.gather(*others, return_exceptions=True)
    assert (type(refused), type(failed), answered) == (BadRequestError, RaypoolError, 1)
    assert (str(failed), slow.done()) == ("KeyError: 'k'", False)
    await callee.release.remote()
    assert (await slow, await callee.sizes.remote()) == ("slow", [4])


async def test_a_call_is_cancelled_alone_before_or_after_it_is_sent(callee, call):
    early, late, kept = (asyncio.create_task(call("wait", n)) for n in ("early", "late", "kept"))
    await asyncio.sleep(0)
    early.cancel()
    await callee.until_waiting.remote({"late", "kept"})
    late.cancel()
    await callee.until_waiting.remote({"kept"})
    await callee.release.remote()
    assert (await kept, await callee.sizes.remote()) == ("kept", [2])


async def test_every_call_hears_of_the_actors_death(callee, call):
    calls = asyncio.gather(call("wait", "a"), call("wait", "b"), return_exceptions=True)
    await callee.until_waiting.remote({"a", "b"})
    ray.kill(callee)
    assert [*map(type, await calls)] == [LostError, LostError]
