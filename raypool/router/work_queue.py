"""The queue of work for one kind of worker."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from ray.actor import ActorHandle

from raypool.errors import DiedError, LostError, RaypoolError, as_raypool_error
from raypool.lru import LruCache
from raypool.protocol.media import Key
from raypool.router.policy.packing import Batch, Packer, Turn
from raypool.runtime.calls import call

logger = logging.getLogger(__name__)
Subject = TypeVar("Subject")
Result = TypeVar("Result")
_MAX_SUSPECTS = 10_000


@dataclass
class Job(Generic[Subject]):
    """One unit of work in a queue: a file to prepare, or a piece to encode."""

    key: Key
    subject: Subject
    cost: int
    nbytes: int
    queued_at: float
    waiters: set["asyncio.Future[Any]"] = field(default_factory=set)
    """One future for each caller that still waits for the result."""


Work: TypeAlias = Callable[
    [Batch[ActorHandle], list[Job[Subject]]], Awaitable[Sequence[Result | RaypoolError]]
]


class WorkQueue(Generic[Subject, Result]):
    """Sends jobs to workers in batches, and retries the jobs of a worker that dies.

    An item that has killed `max_tries` workers is not tried again.
    """

    def __init__(
        self, role: str, packer: Packer[ActorHandle], work: Work[Subject, Result], max_tries: int
    ) -> None:
        self.packer = packer
        self.in_flight: dict[Key, Job[Subject]] = {}
        """The jobs that are queued or running. Everyone who asks for the same key shares one."""
        self.deaths = LruCache[int](_MAX_SUSPECTS)
        """How many workers have died on each item. The count outlasts the requests for the item."""
        self.cost = self.nbytes = 0
        """The total cost and size of the jobs that are queued or running."""
        self.is_held: Callable[[], bool] = lambda: False
        self.unheld: set[Key] = set()
        """The keys of the jobs that are dispatched even while `is_held` stops the rest."""
        self.on_progress: Callable[[], None] = lambda: None
        self._role, self._work, self._max_tries = role, work, max_tries
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def waiters(self) -> int:
        return sum(len(job.waiters) for job in self.in_flight.values())

    def set_workers(self, workers: Sequence[ActorHandle]) -> None:
        self.packer.workers = [*workers]
        self.dispatch()

    def submit(
        self, key: Key, subject: Subject, cost: int, nbytes: int, turn: Turn, is_long: bool = False
    ) -> "asyncio.Future[Result | RaypoolError]":
        """Queue a job, or join the one with the same key. Call `dispatch` afterwards.

        Each caller gets its own future, and so can cancel alone.
        """
        if (deaths := self.deaths.use(key) or 0) >= self._max_tries:
            return resolved(self._verdict())
        if (job := self.in_flight.get(key)) is None:
            job = self.in_flight[key] = Job(key, subject, cost, nbytes, time.monotonic())
            if deaths:
                self.packer.add_suspect(key, cost)
            else:
                self.packer.add(key, cost, job.queued_at, turn, is_long)
            self.cost, self.nbytes = self.cost + cost, self.nbytes + nbytes
        self.packer.promote(key, turn)
        waiter = asyncio.get_running_loop().create_future()
        waiter.add_done_callback(partial(self._leave, job))
        job.waiters.add(waiter)
        return waiter

    def dispatch(self) -> None:
        now_s = time.monotonic()
        while self._may_go() and (batch := self.packer.next_batch(now_s)):
            # A batch runs as its own task, so it outlives the request that started it.
            self._tasks.add(task := asyncio.create_task(self._run(batch)))
            task.add_done_callback(self._tasks.discard)
        if self._timer is not None:
            self._timer.cancel()
        if (due_s := self.packer.due_s) is not None and due_s > now_s:
            self._timer = asyncio.get_running_loop().call_later(due_s - now_s, self._move_on)

    def _may_go(self) -> bool:
        if not self.is_held():
            return True
        for key in self.unheld:
            self.packer.hurry(key)
        return self.packer.has_hurried

    def _move_on(self) -> None:
        self.dispatch()
        self.on_progress()

    async def _run(self, batch: Batch[ActorHandle]) -> None:
        jobs, was_alive = [self.in_flight[key] for key in batch.keys], not batch.is_suspect
        try:
            if batch.is_suspect:  # a worker that was already dead is no evidence against the item
                was_alive = bool(await call(batch.worker.process.remote(), self._role))
            outcomes = await self._work(batch, jobs)
            for job in jobs:
                self.deaths.discard(job.key)
        except DiedError:
            self.packer.workers = [w for w in self.packer.workers if w != batch.worker]
            for job in jobs:
                self._try_again(job, batch.is_suspect, was_alive)
            return
        except RaypoolError as error:
            outcomes = [error] * len(jobs)
        except Exception as error:  # such as from Ray, while the call is made
            logger.exception("A call to the %s could not be made", self._role)
            outcomes = [as_raypool_error(error)] * len(jobs)
        finally:
            self.packer.finish(batch)
            asyncio.get_running_loop().call_soon(self._move_on)
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._finish(job, outcome)

    def note_death(self, key: Key, was_alone: bool = True, was_alive: bool = True) -> int:
        """Count a worker's death against an item, and return the item's count."""
        deaths = (self.deaths.use(key) or 0) + was_alive
        # The count reaches `max_tries` only when the item was alone on the worker that died.
        self.deaths.put(key, deaths := min(deaths, self._max_tries - (not was_alone)), 1)
        return deaths

    def _try_again(self, job: Job[Subject], was_alone: bool, was_alive: bool) -> None:
        if self.note_death(job.key, was_alone, was_alive) >= self._max_tries:
            logger.error("Item %s: %s", job.key, self._verdict())
            self._finish(job, self._verdict())
        elif job.waiters:
            self.packer.add_suspect(job.key, job.cost)
        else:
            self._finish(job, LostError(f"its {self._role} died"))

    def _verdict(self) -> RaypoolError:
        workers = f"{self._max_tries} {self._role}s"
        return RaypoolError(f"{workers} died or stuck on it, so it is not tried again")

    def _finish(self, job: Job[Subject], outcome: Result | RaypoolError) -> None:
        self._release(job)
        for waiter in job.waiters:
            if not waiter.done():
                waiter.set_result(outcome)

    def _leave(self, job: Job[Subject], waiter: "asyncio.Future[Any]") -> None:
        """Drop a job that nobody waits for, unless it has finished or has left in a batch."""
        job.waiters.discard(waiter)
        if not job.waiters and self.in_flight.get(job.key) is job and self.packer.withdraw(job.key):
            self._release(job)
            asyncio.get_running_loop().call_soon(self.on_progress)

    def _release(self, job: Job[Subject]) -> None:
        del self.in_flight[job.key]
        self.unheld.discard(job.key)
        self.cost, self.nbytes = self.cost - job.cost, self.nbytes - job.nbytes


def resolved(value: Result) -> "asyncio.Future[Result]":
    future = asyncio.get_running_loop().create_future()
    future.set_result(value)
    return future
