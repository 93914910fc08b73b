"""Streams over a channel, from an actor on Ray whose steps each give every stream one value."""

import asyncio

import pytest
import ray

from raypool import BadRequestError, RaypoolError
from raypool.errors import LostError, UnavailableError
from raypool.runtime.channel import Channel
from tests.runtime.callee import Callee


def streams(channel, names, length=9):
    return [channel.stream(Callee.count, name, length) for name in names]


async def step(callee, names, streams):
    *values, _ = await asyncio.gather(*map(anext, streams), callee.step.remote(names))
    return values


async def test_a_step_is_one_reply_for_each_channel(callee, channel):
    each = [*streams(channel, "abc", 3), *streams(Channel(callee, "router"), "d", 3)]
    for number in range(3):
        assert await step(callee, "abcd", each) == [(name, number) for name in "abcd"]
    assert [await anext(stream, None) for stream in each] == [None] * 4
    # The last values leave together with the ends of their streams.
    assert await callee.seen.remote() == ([1, 3], [1, 1, 2, 3, 3, 6])
    assert await callee.held.remote() == 0


@pytest.mark.parametrize("name", ["good", "bad"])
async def test_values_stay_in_order_when_the_end_or_an_error_overtakes_them(callee, channel, name):
    (stream,) = streams(channel, [name], 2)
    first = asyncio.ensure_future(anext(stream))
    await callee.make_next_reply.remote("late")
    await callee.step.remote([name])
    await callee.until.remote(replies=1)
    await callee.step.remote([name])
    await callee.until.remote([])
    await channel.call(Callee.echo, "this exchange takes the stream's later messages")
    assert not first.done()

    await callee.let_the_late_reply_go.remote()

    assert await first == (name, 0)
    if name == "good":
        assert [value async for value in stream] == [(name, 1)]
    else:
        with pytest.raises(BadRequestError, match="it went wrong"):
            await anext(stream)


async def test_a_stream_that_is_closed_or_fails_ends_alone(callee, channel):
    kept, closed, bad = each = streams(channel, names := ["kept", "closed", "bad"])
    await step(callee, names, each)
    await closed.aclose()
    await callee.step.remote(["kept", "bad"])  # which waits until the closed one has ended there
    with pytest.raises(BadRequestError, match="it went wrong"):
        await anext(bad)
    assert await anext(kept) == ("kept", 1)
    assert await step(callee, ["kept"], [kept]) == [("kept", 2)]
    await kept.aclose()
    await callee.until.remote([])


async def test_every_stream_hears_of_the_actors_death(callee, channel):
    await step(callee, "ab", each := streams(channel, "ab"))
    ray.kill(callee)
    for stream in each:
        with pytest.raises(LostError, match="the router is unavailable"):
            await asyncio.wait_for(anext(stream), 30)


async def test_closing_a_channel_fails_its_streams_and_ends_them_in_the_actor(callee, channel):
    await step(callee, "ab", each := streams(channel, "ab"))
    reading = asyncio.ensure_future(anext(each[0]))
    await asyncio.sleep(0)

    channel.close()

    for later in (reading, anext(each[1]), channel.call(Callee.echo, 1)):
        with pytest.raises(UnavailableError, match="closed"):
            await asyncio.wait_for(later, 30)
    await callee.until.remote([])


async def test_after_a_lost_reply_no_stream_goes_on_with_a_gap_and_new_ones_work(callee, channel):
    await callee.set_times.remote(600, 600)
    await step(callee, "ab", each := streams(channel, "ab"))
    # This exchange waits behind the one whose reply is lost, and nobody will listen to it. The
    # actor ignores the cancellations, so that it goes on waiting.
    slow = asyncio.ensure_future(channel.call(Callee.wait, "slow"))
    await callee.until.remote(["a", "b", "slow"])
    await callee.ignore_cancels.remote()
    await callee.make_next_reply.remote("lost")
    await callee.step.remote(["a", "b", "slow"])

    for waiter in (*map(anext, each), slow):
        with pytest.raises(RaypoolError, match="the reply was lost"):
            await asyncio.wait_for(waiter, 30)
    assert await asyncio.wait_for(channel.call(Callee.echo, "new"), 10) == "new"
