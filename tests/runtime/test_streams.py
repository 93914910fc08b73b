"""Streams over a channel, from an actor on Ray whose steps each give every stream one value."""

import asyncio
import os
import signal

import pytest
import ray

from raypool import BadRequestError, RaypoolError
from raypool.errors import DiedError, LostError, UnavailableError
from raypool.runtime.channel import Channel
from tests.runtime.callee import Callee, Caller


@pytest.fixture(params=["by Ray", "by wire"])
async def channel(callee, request):
    channel = Channel(callee, "engine", is_plain=request.param == "by wire")
    async with asyncio.timeout(60):
        while channel._wire and not channel._wire.is_open:
            await asyncio.sleep(0.01)
    yield channel
    channel.close()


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


@pytest.mark.parametrize("how", ["by Ray", "by itself"])
async def test_every_stream_hears_of_the_actors_death_and_later_calls_are_lost(
    callee, channel, how
):
    await step(callee, "ab", each := streams(channel, "ab"))
    if how == "by Ray":
        ray.kill(callee)
    else:
        os.kill(await callee.__ray_call__.remote(lambda _: os.getpid()), signal.SIGKILL)
    for stream in each:
        with pytest.raises(DiedError, match="the engine is unavailable"):
            await asyncio.wait_for(anext(stream), 30)
    with pytest.raises(LostError):
        await channel.call(Callee.echo, "too late to be the cause")


@pytest.mark.parametrize("is_open", [True, False], ids=["by wire", "before the wire was open"])
async def test_streams_end_as_soon_as_their_callers_socket_closes(callee, is_open):
    await callee.set_times.remote(600, 600)
    channel = Channel(callee, "engine", is_plain=True)

    async def open_wire():
        async with asyncio.timeout(60):
            while not channel._wire.is_open:
                await asyncio.sleep(0.01)

    if is_open:
        await open_wire()
    reading = asyncio.ensure_future(anext(channel.stream(Callee.count, "left behind", 9)))
    await callee.until.remote(["left behind"])
    await open_wire()
    await callee.ignore_cancels.remote()  # a dead process sends none

    channel.close()

    await callee.until.remote([])
    with pytest.raises(UnavailableError):
        await reading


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


async def test_streams_end_when_their_caller_on_another_node_dies(callee):
    await callee.set_times.remote(600, 600)
    await callee.move_to_another_node.remote()
    caller = ray.remote(Caller).remote(callee)
    caller.listen.remote("left behind")
    await callee.until.remote(["left behind"])
    await callee.until_tied.remote()

    ray.kill(caller)

    await callee.until.remote([])


async def test_a_call_to_an_idle_actor_that_has_died_on_another_node_is_lost(callee):
    await callee.move_to_another_node.remote()
    channel = Channel(callee, "engine", is_plain=True)
    await callee.until_tied.remote()

    ray.kill(callee)
    async with asyncio.timeout(30):
        while channel._background:
            await asyncio.sleep(0.01)

    with pytest.raises(LostError):
        await channel.call(Callee.echo, "too late to be the cause")
