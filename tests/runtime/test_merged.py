import asyncio
from contextlib import aclosing

import pytest

from raypool.runtime.calls import Merged


async def stream(*items, then=None, closed=None):
    try:
        for item in items:
            yield item
            await asyncio.sleep(0)
        if then:
            await then()
    finally:
        if closed is not None:
            closed.append(items)


async def forever():
    await asyncio.Event().wait()


async def fail():
    raise KeyError("a want")


async def test_it_ends_with_the_first_stream_and_closes_the_others():
    closed = []
    merged = Merged().of(stream(1, 2, 3), stream("a"), stream("b", then=forever, closed=closed))
    assert [item async for item in merged] == [1, "a", "b", 2, 3]
    assert closed == [("b",)]


async def test_a_failure_of_what_it_watches_ends_a_silent_stream():
    closed, merged = [], Merged()
    async with aclosing(merged.of(stream(1, then=forever, closed=closed))) as items:
        assert await anext(items) == 1
        merged.watch(fail())
        with pytest.raises(KeyError, match="a want"):
            await anext(items)
    assert closed == [(1,)]
