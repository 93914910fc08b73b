"""Calls made together, to an actor on Ray."""

import asyncio

import pytest
import ray
from ray._private.worker import global_worker

from raypool import BadRequestError, RaypoolError
from raypool.errors import LostError
from raypool.rpc import bundles
from raypool.rpc.bundles import Bundler, TakesBundles
from tests.support.servers import wait_until


class Callee(TakesBundles):
    def __init__(self):
        super().__init__()
        self._sizes, self._waiting, self._gate = [], set(), asyncio.Event()
        self._admitting = asyncio.Event()
        self._admitting.set()

    async def submit(self, calls):
        self._sizes.append(len(calls))
        await self._admitting.wait()
        return await super().submit(calls)

    async def hold_bundles_until_one_is_abandoned(self):
        self._admitting.clear()

    async def abandon(self, ticket):
        await super().abandon(ticket)
        self._admitting.set()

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

    async def expire_after(self, seconds):
        bundles._UNCOLLECTED_S = seconds

    async def held(self):
        return len(self._bundled)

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


async def test_a_bundle_stays_small_enough_to_travel_in_its_call(callee, call):
    assert await asyncio.gather(*(call("echo", n, nbytes=20_000) for n in range(8))) == [*range(8)]
    assert sorted(await callee.sizes.remote()) == [2, 3, 3]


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


async def test_a_cancellation_that_overtakes_its_bundle_still_counts(callee, call):
    await callee.hold_bundles_until_one_is_abandoned.remote()
    cancelled, kept = (asyncio.create_task(call("wait", name)) for name in ("cancelled", "kept"))
    await asyncio.to_thread(wait_until, lambda: ray.get(callee.sizes.remote()), 30)
    cancelled.cancel()
    await callee.until_waiting.remote({"kept"})
    await callee.release.remote()
    assert await kept == "kept"


async def test_a_slow_call_keeps_no_other_calls_objects_alive(callee, call):
    file = ray.put(bytes(200_000))
    name, slow = file.hex(), asyncio.create_task(call("wait", "slow"))
    await asyncio.gather(call("echo", [file]))
    del file
    await asyncio.sleep(0)
    counted = global_worker.core_worker.get_all_reference_counts
    await asyncio.to_thread(wait_until, lambda: name not in counted(), 30)
    await callee.release.remote()
    assert (await slow, await callee.sizes.remote()) == ("slow", [2])


async def test_results_that_nobody_collects_are_dropped(callee):
    await callee.expire_after.remote(0.1)
    assert await callee.submit.remote({"ticket": ("wait", ("name",))}) == {}
    await callee.release.remote()
    await asyncio.to_thread(wait_until, lambda: not ray.get(callee.held.remote()), 30)
    assert isinstance((await callee.collect.remote(["ticket"]))["ticket"], LostError)
