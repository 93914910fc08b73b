"""The actor's end of its socket to vLLM's core."""

import asyncio
import time

import pytest
import zmq

from raypool.engine.vllm.core_messages import CoreSocket, Started, open_socket, send


@pytest.mark.parametrize("turns", range(8))
async def test_a_drain_hands_out_all_in_order_however_far_the_listener_has_come(turns):
    """A request can learn of the core's death in any turn of the event loop."""
    core, scheduler, heard = CoreSocket(), open_socket(zmq.Context.instance()), asyncio.Queue()
    core.listeners.append(heard.put_nowait)
    core.listen()
    try:
        scheduler.connect(core.address)
        send(scheduler, Started(["connected"]))
        await heard.get()
        last = [Started(["first"]), Started(["second"])]
        for message in last:
            send(scheduler, message)
        time.sleep(0.05)  # noqa: ASYNC251 (the loop is busy as they arrive)
        for _ in range(turns):
            await asyncio.sleep(0)

        core.drain()

        assert [heard.get_nowait() for _ in range(heard.qsize())] == last
    finally:
        scheduler.close()
        core.close()
