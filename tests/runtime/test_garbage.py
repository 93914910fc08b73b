import asyncio
import gc
import threading
import weakref

import pytest

from raypool.runtime.garbage import Sweeper


class Cycle:
    def __init__(self):
        self.itself = self


def old_cycle():
    cycle = Cycle()
    gc.collect(1)  # which moves it to the oldest generation
    return cycle


@pytest.fixture(autouse=True)
def collections():
    """The generations that were collected, while Python starts no collection by itself."""
    seen = []
    gc.callbacks.append(note := lambda at, info: at == "start" and seen.append(info["generation"]))
    gc.disable()
    yield seen
    gc.enable()
    gc.callbacks.remove(note)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("raypool.runtime.garbage._WAITS_S", (0.01, 0.1))


async def leave(sweeper, make, nbytes):
    sweeper.expect_freed(finished := make(), nbytes)
    reference = weakref.ref(finished)
    del finished
    await asyncio.sleep(0.02)
    return reference


async def test_cycles_are_collected_once_they_hold_too_much():
    sweeper = Sweeper(max_bytes=100)
    first = await leave(sweeper, old_cycle, 60)
    assert first() is not None
    second = await leave(sweeper, old_cycle, 60)
    assert (first(), second()) == (None, None)


async def test_work_that_frees_itself_costs_only_a_young_collection_now_and_then(collections):
    sweeper, unseen = Sweeper(max_bytes=100), weakref.ref(Cycle())
    for _ in range(5):
        await leave(sweeper, threading.Event, 30)
    assert collections == [1] and unseen() is None


async def test_what_is_still_in_use_is_collected_later():
    in_use = [Cycle()]
    reference = await leave(Sweeper(max_bytes=100), lambda: in_use[0], 1000)
    in_use.clear()
    await asyncio.sleep(0.2)
    assert reference() is None
