"""What is particular to a wire. test_streams.py runs over one too."""

import asyncio
import os

import pytest
import uvloop

from raypool import RaypoolError
from raypool.runtime.wire import Wire, WireServer


async def answer(value):
    return (lambda: "no pickle holds this") if value is None else value


async def wire_to(address):
    wire = Wire(asyncio.sleep(0, address), "engine")
    async with asyncio.timeout(30):
        while not (wire.is_open or wire._reading.done()):
            await asyncio.sleep(0.01)
    return wire


def test_on_the_loop_of_rays_actors_it_carries_any_size_and_outlives_a_bad_reply():
    async def run():
        wire = await wire_to((server := WireServer(answer)).address)
        bad, large = wire.ask(None), wire.ask(sent := os.urandom(5 << 20))
        with pytest.raises(RaypoolError, match="pickle"):
            await bad
        assert await large == sent and wire.is_open, server.address
        wire.close()

    uvloop.run(run())


async def test_the_actor_hears_whose_wire_has_closed():
    closed = asyncio.Queue()
    server = WireServer(answer, closed.put_nowait)
    leaving, staying = await wire_to(server.address), await wire_to(server.address)
    assert [await leaving.ask("leaves"), await staying.ask("stays")] == ["leaves", "stays"]

    leaving.close()

    assert await asyncio.wait_for(closed.get(), 30) == "leaves"
    assert await staying.ask("stays") == "stays" and closed.empty()
    staying.close()


async def test_it_stays_shut_if_the_actor_is_on_another_machine():
    assert not (await wire_to("\0raypool-elsewhere")).is_open


async def test_it_shuts_on_another_users_process(monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    server = WireServer(answer)
    assert not (await wire_to(server.address)).is_open
