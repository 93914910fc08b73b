"""An actor that serves streams and tells what it has seen, and an actor that calls it."""

import asyncio
import os

from raypool import BadRequestError
from raypool.runtime import streams
from raypool.runtime.streams import StreamClient, StreamServer


class Streamer:
    def __init__(self):
        self._running, self._step = set(), asyncio.Event()

    async def start(self, frozen_s=streams.FROZEN_S):
        streams.FROZEN_S = frozen_s
        self._server = StreamServer(self._serve)
        return os.getpid()

    async def endpoint(self, after_s=0):
        return await self._server.endpoint(after_s)

    async def until(self, running):
        async with asyncio.timeout(30):
            while self._running != set(running):
                await asyncio.sleep(0.01)

    async def step(self, running):
        await self.until(running)
        self._step.set()
        self._step.clear()

    async def _serve(self, request, send):
        """Send one number at each step. Bytes are sent back at once."""
        if isinstance(request, bytes):
            return send(request)
        name, length = request
        self._running.add(name)
        try:
            for number in range(length):
                await self._step.wait()
                if name == "bad" and number == 1:
                    raise BadRequestError("it went wrong")
                send((lambda: "no pickle holds this") if name == "odd" else number)
        finally:
            self._running.remove(name)


class Inbox:
    def __init__(self):
        self.values, self.ending = asyncio.Queue(), asyncio.Future()
        self.receive, self.end = self.values.put_nowait, self.ending.set_result

    async def value(self):
        return await asyncio.wait_for(self.values.get(), 30)

    async def error(self):
        return await asyncio.wait_for(self.ending, 30)


class Listener:
    async def pid(self):
        return os.getpid()

    async def listen(self, streamer, name):
        client, inbox = StreamClient(streamer.endpoint.remote, "engine"), Inbox()
        await client.connected()
        with client.stream((name, 9), inbox):
            return await inbox.ending
