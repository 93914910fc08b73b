"""An actor for channels to call, which tells what it has seen."""

import asyncio

from raypool import BadRequestError
from raypool.runtime import service
from raypool.runtime.service import Service


class Callee(Service):
    def __init__(self):
        super().__init__()
        self._brought, self._taken = [], []
        self._running, self._gate, self._step = set(), asyncio.Event(), asyncio.Event()
        self._arrivals, self._departures = asyncio.Event(), asyncio.Event()
        self._arrivals.set()
        self._next_reply, self._obeys_cancels = None, True

    # Ray calls these directly.

    async def exchange(self, name, calls):
        self._brought += [len(calls)] if calls else []
        await self._arrivals.wait()
        if messages := await super().exchange(name, calls):
            self._taken.append(len(messages))
            fate, self._next_reply = self._next_reply, None
            if fate == "lost":
                raise OSError("the reply was lost")
            if fate == "late":
                await self._departures.wait()
        return messages

    async def cancel(self, name, numbers):
        if self._obeys_cancels:
            await super().cancel(name, numbers)
        self._arrivals.set()

    async def ignore_cancels(self):
        self._obeys_cancels = False

    async def hold_exchanges_until_a_cancel(self):
        self._arrivals.clear()

    async def make_next_reply(self, fate):
        self._next_reply = fate

    async def let_the_late_reply_go(self):
        self._departures.set()

    async def set_times(self, wait_s, lease_s):
        service.WAIT_S, service.LEASE_S = wait_s, lease_s

    async def until(self, running=None, replies=0, exchanges=0):
        async with asyncio.timeout(30):
            while (
                (running is not None and self._running != set(running))
                or len(self._taken) < replies
                or len(self._brought) < exchanges
            ):
                await asyncio.sleep(0.01)

    async def release(self):
        self._gate.set()

    async def step(self, running):
        await self.until(running)
        self._step.set()
        self._step.clear()

    async def seen(self):
        """The calls of each exchange that had any, and the messages of each reply that had."""
        return sorted(self._brought), sorted(self._taken)

    async def held(self):
        return sum(len(each.running) + len(each.messages) for each in self._channels.values())

    # Channels call these.

    async def echo(self, value):
        return value

    async def fail(self, error):
        raise error

    async def wait(self, name):
        self._running.add(name)
        try:
            await self._gate.wait()
            return name
        finally:
            self._running.remove(name)

    async def count(self, name, length):
        """One number at each step."""
        self._running.add(name)
        try:
            for number in range(length):
                await self._step.wait()
                if name == "bad" and number == 1:
                    raise BadRequestError("it went wrong")
                yield name, number
        finally:
            self._running.remove(name)
