"""Outputs on their way from an actor on Ray, whose steps each give every stream one."""

import asyncio
from collections import namedtuple

import pytest
import ray

from raypool import BadRequestError
from raypool.errors import UnavailableError
from raypool.rpc.relay import Inbox, Outbox

Output = namedtuple("Output", "name index finished")


class Stepping:
    def __init__(self):
        self._outbox, self._step, self._running = Outbox(), asyncio.Event(), 0
        self._messages, self._delay_s = [], 0

    async def generate(self, ticket, name, length):
        async def outputs():
            self._running += 1
            try:
                for index in range(length):
                    await self._step.wait()
                    if name == "bad" and index == 1:
                        raise BadRequestError("it went wrong")
                    yield Output(name, index, index == length - 1)
            finally:
                self._running -= 1

        return await self._outbox.post(ticket, outputs())

    async def take(self, inbox):
        if taken := await self._outbox.take(inbox):
            self._messages.append(len(taken))
            await asyncio.sleep(self._delay_s)
        return taken

    async def step(self, running):
        while self._running != running:
            await asyncio.sleep(0.01)
        self._step.set()
        self._step.clear()

    async def delay_messages(self, seconds):
        self._delay_s = seconds

    async def seen(self):
        return self._messages, self._outbox._untaken


@pytest.fixture
def engine(local_ray):
    return ray.remote(Stepping).remote()


def stream(inbox, name, length):
    return inbox.receive(lambda ticket: inbox.engine.generate.remote(ticket, name, length))


async def step(engine, *streams):
    *outputs, _ = await asyncio.gather(*map(anext, streams), engine.step.remote(len(streams)))
    return [(output.name, output.index) for output in outputs]


async def test_a_step_is_one_message_for_each_front_end(engine):
    ours, theirs = Inbox(engine), Inbox(engine)
    streams = [*(stream(ours, name, 3) for name in "abc"), stream(theirs, "d", 3)]
    for index in range(3):
        assert await step(engine, *streams) == [(name, index) for name in "abcd"]
    assert [await anext(each, None) for each in streams] == [None] * 4
    messages, left = await engine.seen.remote()
    assert (sorted(messages), left) == ([1, 1, 3, 3], {})  # the last outputs end their calls


async def test_outputs_stay_in_order_when_the_end_overtakes_a_message(engine):
    await engine.delay_messages.remote(1)
    first = asyncio.ensure_future(anext(outputs := stream(Inbox(engine), "a", 3)))
    await engine.step.remote(1)
    while not (await engine.seen.remote())[0]:
        await asyncio.sleep(0.01)
    for _ in range(2):
        await engine.step.remote(1)
    assert [(await first).index, *[output.index async for output in outputs]] == [0, 1, 2]


async def test_a_stream_that_is_closed_or_fails_ends_alone(engine):
    inbox = Inbox(engine)
    kept, closed, bad = (stream(inbox, name, 9) for name in ("kept", "closed", "bad"))
    await step(engine, kept, closed, bad)
    await closed.aclose()
    await engine.step.remote(2)
    with pytest.raises(BadRequestError, match="it went wrong"):
        await anext(bad)
    assert (await anext(kept)).index == 1
    assert await step(engine, kept) == [("kept", 2)]
    await kept.aclose()


async def test_what_came_before_an_error_arrives_before_it(engine):
    await engine.delay_messages.remote(1)
    first = asyncio.ensure_future(anext(outputs := stream(Inbox(engine), "bad", 3)))
    for _ in range(2):
        await engine.step.remote(1)
    assert (await first).index == 0
    with pytest.raises(BadRequestError):
        await anext(outputs)


async def test_every_stream_hears_of_the_engines_death(engine):
    inbox = Inbox(engine)
    await step(engine, *(streams := [stream(inbox, name, 9) for name in "ab"]))
    ray.kill(engine)
    await asyncio.wait_for(inbox._taking, 30)  # it asks no more, though nobody is reading
    for each in streams:
        with pytest.raises(UnavailableError, match="the engine is unavailable"):
            await anext(each)
