"""Calls over a channel, to an actor on Ray."""

import asyncio

import pytest
import ray
from ray._private.worker import global_worker

from raypool import BadRequestError, RaypoolError
from raypool.errors import LostError, UnavailableError
from tests.runtime.callee import Callee
from tests.support.servers import wait_until


def waiting(channel, *names):
    return [asyncio.create_task(channel.call(Callee.wait, name)) for name in names]


async def test_the_calls_of_one_turn_share_ray_calls(callee, channel):
    assert await asyncio.gather(*(channel.call(Callee.echo, n) for n in range(100))) == [
        *range(100)
    ]
    assert await channel.call(Callee.echo, None) is None
    assert (await callee.seen.remote())[0] == [1, 36, 64]


async def test_an_exchange_stays_small_enough_to_travel_in_its_ray_call(callee, channel):
    calls = (channel.call(Callee.echo, n, nbytes=20_000) for n in range(8))
    assert await asyncio.gather(*calls) == [*range(8)]
    assert (await callee.seen.remote())[0] == [2, 3, 3]


async def test_a_slow_or_failing_call_holds_up_no_other(callee, channel):
    (slow,) = waiting(channel, "slow")
    errors = BadRequestError("no"), KeyError("k"), asyncio.CancelledError()
    others = *(channel.call(Callee.fail, error) for error in errors), channel.call(Callee.echo, 1)
    *failures, answered = await asyncio.gather(*others, return_exceptions=True)
    assert [*map(type, failures)] == [BadRequestError, RaypoolError, UnavailableError]
    assert (str(failures[1]), answered, slow.done()) == ("KeyError: 'k'", 1, False)
    await callee.release.remote()
    assert (await slow, (await callee.seen.remote())[0]) == ("slow", [5])


async def test_an_argument_that_does_not_pickle_spares_the_running_calls(callee, channel):
    (slow,) = waiting(channel, "slow")
    await callee.until.remote(["slow"])
    with pytest.raises(RaypoolError, match="TypeError"):
        await channel.call(Callee.echo, (n for n in ()))  # Ray Serve makes locks picklable
    await callee.release.remote()
    assert await slow == "slow"


async def test_a_call_is_cancelled_alone_before_or_after_it_is_sent(callee, channel):
    early, late, kept = waiting(channel, "early", "late", "kept")
    await asyncio.sleep(0)
    early.cancel()
    await callee.until.remote(["late", "kept"])
    late.cancel()
    await callee.until.remote(["kept"])
    await callee.release.remote()
    assert (await kept, await callee.held.remote()) == ("kept", 0)


async def test_a_cancellation_that_overtakes_its_call_still_counts(callee, channel):
    await callee.hold_exchanges_until_a_cancel.remote()
    cancelled, kept = waiting(channel, "cancelled", "kept")
    await callee.until.remote(exchanges=1)
    cancelled.cancel()
    await callee.until.remote(["kept"])
    await callee.release.remote()
    assert await kept == "kept"


async def test_every_call_hears_of_the_actors_death(callee, channel):
    calls = asyncio.gather(*waiting(channel, "a", "b"), return_exceptions=True)
    await callee.until.remote("ab")
    ray.kill(callee)
    assert [*map(type, await calls)] == [LostError, LostError]


async def test_a_slow_call_keeps_no_other_calls_objects_alive(callee, channel):
    file = ray.put(bytes(200_000))
    name, (slow,) = file.hex(), waiting(channel, "slow")
    await asyncio.gather(channel.call(Callee.echo, [file]))
    del file
    await asyncio.sleep(0)
    counted = global_worker.core_worker.get_all_reference_counts
    await asyncio.to_thread(wait_until, lambda: name not in counted(), 30)
    await callee.release.remote()
    assert (await slow, (await callee.seen.remote())[0]) == ("slow", [2])


async def test_a_call_outlasts_the_lease_while_its_caller_lives(callee, channel):
    await callee.set_times.remote(0.05, 1)
    (slow,) = waiting(channel, "slow")
    await callee.until.remote(["slow"])
    await asyncio.sleep(1.5)
    await callee.release.remote()
    assert await slow == "slow"


async def test_the_calls_of_a_caller_that_fell_silent_are_ended_and_it_is_told(callee):
    await callee.set_times.remote(0.05, 0.5)
    assert await callee.exchange.remote("silent", {0: ("wait", ("a",))}) == []
    await callee.until.remote([])
    assert await callee.held.remote() == 0
    with pytest.raises(LostError, match="silent"):
        await callee.exchange.remote("silent", {})
