import asyncio
from contextlib import ExitStack

import pytest
from pydantic import ByteSize

from raypool import BadRequestError
from raypool.frontend.response_room import ResponseRoom


async def test_responses_take_turns_in_order_and_one_that_leaves_holds_nothing():
    room, stacks, waited = ResponseRoom(ByteSize(400)), [ExitStack() for _ in range(4)], []
    tasks = [
        asyncio.create_task(room.take(nbytes, stacks[n], lambda n=n: waited.append(n)))
        for n, nbytes in enumerate([200, 300, 200, 100])
    ]

    async def served():
        await asyncio.sleep(0.01)
        return [n for n, task in enumerate(tasks) if task.done() and not task.cancelled()]

    assert await served() == [0] and waited == [1, 2, 3]
    tasks[1].cancel()
    assert await served() == [0]
    stacks[0].close()
    assert await served() == [0, 2, 3]


async def test_a_response_that_could_never_fit_is_refused():
    with pytest.raises(BadRequestError, match=r"server\.max_response_size \(400B"):
        await ResponseRoom(ByteSize(400)).take(301, ExitStack(), pytest.fail)


async def forecasts(*sizes):
    for size in sizes:
        yield size


async def test_a_forecast_that_is_too_large_ends_the_wait_for_the_images():
    never = asyncio.get_running_loop().create_future()
    with pytest.raises(BadRequestError, match=r"server\.max_response_size"):
        await ResponseRoom(ByteSize(400)).unless_too_large(never, forecasts(200, 101))
    assert never.cancelled()


async def test_a_forecast_that_fits_waits_for_the_images():
    slow = asyncio.sleep(0.4, "layouts")
    assert (
        await ResponseRoom(ByteSize(400)).unless_too_large(slow, forecasts(200, 100)) == "layouts"
    )
