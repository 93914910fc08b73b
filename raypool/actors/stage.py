"""One step of the router's: a queue of images, the workers that take them, and their deaths."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from ray.actor import ActorHandle

from raypool.actors.base import call
from raypool.actors.flights import Flights
from raypool.core.ledger import Ledger
from raypool.core.packing import Batch, Packer
from raypool.errors import LostError, RaypoolError, UnavailableError
from raypool.types import Key

logger = logging.getLogger(__name__)
Subject = TypeVar("Subject")
Result = TypeVar("Result")
_MAX_DEADLY = 10_000


@dataclass
class Job(Generic[Subject]):
    key: Key
    subject: Subject
    cost: int
    nbytes: int
    queued_at: float
    deaths: int = 0


Work: TypeAlias = Callable[
    [Batch[ActorHandle], list[Job[Subject]]], Awaitable[Sequence[Result | RaypoolError]]
]


class Stage(Generic[Subject, Result]):
    def __init__(
        self, role: str, packer: Packer[ActorHandle], work: Work[Subject, Result], max_tries: int
    ) -> None:
        self.packer = packer
        self.flights = Flights[Job[Subject], Result](self._withdraw)
        self.deadly = Ledger[RaypoolError](_MAX_DEADLY)
        """Images that killed workers, so that sending one again kills no more."""
        self.cost = self.nbytes = 0
        """Of all that is in flight."""
        self.is_held: Callable[[], bool] = lambda: False
        self.on_progress: Callable[[], None] = lambda: None
        self._role, self._work, self._max_tries = role, work, max_tries
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def submit(
        self, key: Key, subject: Subject, cost: int, nbytes: int, rank: int
    ) -> "asyncio.Future[Result | RaypoolError]":
        """Queue an image, or join its flight. `dispatch` then sends what it can."""
        if verdict := self.deadly.use(key):
            return resolved(verdict)
        if key not in self.flights:
            self.flights.claim(key, job := Job(key, subject, cost, nbytes, time.monotonic()))
            self.packer.add(key, cost, job.queued_at, rank)
            self.cost, self.nbytes = self.cost + cost, self.nbytes + nbytes
        return self.flights.join(key)

    def dispatch(self) -> None:
        now_s = time.monotonic()
        while not self.is_held() and (batch := self.packer.next_batch(now_s)):
            # As a task of its own, work outlives the request that began it.
            self._tasks.add(task := asyncio.create_task(self._run(batch)))
            task.add_done_callback(self._tasks.discard)
        if self._timer is not None:
            self._timer.cancel()
        if (due_s := self.packer.due_s) is not None and due_s > now_s:
            self._timer = asyncio.get_running_loop().call_later(due_s - now_s, self._move_on)

    def _move_on(self) -> None:
        self.dispatch()
        self.on_progress()

    async def _run(self, batch: Batch[ActorHandle]) -> None:
        jobs, was_alive = [self.flights[key] for key in batch.keys], not batch.is_suspect
        try:
            if batch.is_suspect:  # a worker that had died already is no evidence against it
                was_alive = bool(await call(batch.worker.process.remote(), self._role))
            outcomes = await self._work(batch, jobs)
        except RaypoolError as error:
            if isinstance(error, UnavailableError) and not isinstance(error, LostError):
                self.packer.workers = [w for w in self.packer.workers if w != batch.worker]
                for job in jobs:
                    job.deaths += was_alive
                    self._try_again(job, batch.is_suspect)
                return
            outcomes = [error] * len(jobs)
        finally:
            self.packer.finish(batch)
            asyncio.get_running_loop().call_soon(self._move_on)
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._land(job, outcome)

    def _try_again(self, job: Job[Subject], was_alone: bool) -> None:
        if was_alone and job.deaths >= self._max_tries:
            cause = f"{job.deaths} {self._role}s died or stuck on it, so it is not tried again"
            logger.error("Image %s: %s", job.key, cause)
            self.deadly.put(job.key, verdict := RaypoolError(cause), 1)
            self._land(job, verdict)
        elif self.flights.is_wanted(job.key):
            self.packer.add_suspect(job.key, job.cost)
        else:
            self._land(job, LostError(f"its {self._role} died"))

    def _land(self, job: Job[Subject], outcome: Result | RaypoolError) -> None:
        self._release(job)
        self.flights.land(job.key, outcome)

    def _withdraw(self, key: Key) -> bool:
        if is_withdrawn := self.packer.withdraw(key):
            self._release(self.flights[key])
            asyncio.get_running_loop().call_soon(self.on_progress)
        return is_withdrawn

    def _release(self, job: Job[Subject]) -> None:
        self.cost, self.nbytes = self.cost - job.cost, self.nbytes - job.nbytes


def resolved(value: Result) -> "asyncio.Future[Result]":
    future = asyncio.get_running_loop().create_future()
    future.set_result(value)
    return future
