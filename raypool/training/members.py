"""The engines' actors, each with what the supervisor knows that it has of the desired state."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from raypool.errors import RaypoolError, UnavailableError, WakeError, error_for
from raypool.protocol.training import KV_CACHE, WEIGHTS, Adapter, PauseChange, Sleep
from raypool.runtime.calls import call
from raypool.supervisor.launcher import Instance
from raypool.supervisor.replica import Replica
from raypool.training.state import Desired, EngineTarget
from raypool.training.weights import Copy, WorkerCall

logger = logging.getLogger(__name__)
RETRY_AFTER_S = 15
"""For loading a tower or an adapter, each try at which reads it whole."""
T = TypeVar("T")


@dataclass(eq=False)
class Member:
    replica: Replica
    instance: Instance
    copy: Copy
    order: EngineTarget = field(default_factory=EngineTarget)
    """The last that it followed."""
    ordering: asyncio.Lock = field(default_factory=asyncio.Lock)
    change: PauseChange | None = None
    """One that it is making, which may last as long as its requests do."""
    has_rested: bool = False
    """Since its last order, which thus no longer tells how it is."""
    wake_error: WakeError | None = None
    """Since the trainer's last change."""
    adapters: set[Adapter] = field(default_factory=set)
    """Those that it has loaded."""
    failed_adapters: dict[Adapter, tuple[str, float]] = field(default_factory=dict)
    """Those that it could not load, each with the cause and the time to try again."""
    served: tuple[frozenset[Adapter], dict[str, str]] | None = None
    """What it was last told to serve and to refuse, or `None` if it must be told again."""
    calls: int = 0
    """A trainer's, in flight. One may block the engine's core until the trainer makes another."""
    has_transfer: bool = False
    replayed: int | None = None
    """The count of updates at which the last one was replayed on it."""
    lacks_weights: str | None = None

    @property
    def index(self) -> int:
        return self.replica.index

    @property
    def is_alive(self) -> bool:
        return self.replica.instance is self.instance and self.replica.is_running

    async def ask(self, method: str, *args: Any) -> Any:
        try:
            return await call(getattr(self.instance.actor, method).remote(*args), self.replica.name)
        except UnavailableError as error:
            self.fail(str(error))
            raise

    async def call_workers(self, worker_call: WorkerCall, needs_all: bool = False) -> list[Any]:
        place = self.index if worker_call.engine is None else 0
        self.calls += 1
        try:
            return await self.ask("call_workers", worker_call, place, needs_all)
        finally:
            self.calls -= 1

    async def rest(self, change: PauseChange, desired: Desired) -> None:
        async with self.ordering:  # or an order with the old rest could resume it
            before = desired.rests[self.index]
            after, self.change = change.after(before), change
            # Not asleep yet, as requests that it waits for need the encoders.
            desired.rests[self.index] = replace(after, asleep=before.asleep)
            try:
                await self.ask("rest", change)
            except RaypoolError:
                after = before if self.is_alive else after
                raise
            finally:
                desired.rests[self.index], self.change, self.has_rested = after, None, True

    async def follow(self, desired: Desired) -> None:
        """One that cannot is replaced, unless it only failed to wake."""
        if desired.order(self.copy) == self.order and not (self.has_rested or self.change):
            return
        async with self.ordering:
            try:
                await self.ask("follow", order := desired.order(self.copy))
                self.order, self.has_rested = order, False
            except WakeError as error:
                asleep = self.order.rest.asleep | {KV_CACHE}
                desired.rests[self.index] = replace(order.rest, is_paused=True, asleep=asleep)
                self.wake_error, self.has_rested = error, True
                logger.warning("Engine %d: %s", self.index, error)
            except RaypoolError as error:
                self.fail(f"it could not pause or resume: {error}")

    def is_idle(self, desired: Desired) -> bool:
        """Whether its weights can be read or written now."""
        asleep = self.order.rest.asleep | desired.rests[self.index].asleep
        is_busy = self.calls or self.has_rested or isinstance(self.change, Sleep)
        return not is_busy and WEIGHTS not in asleep

    def fail(self, cause: str) -> None:
        if self.is_alive:
            self.replica.fail(cause)


async def outcomes(asked: Iterable[Awaitable[T]]) -> list[T | RaypoolError]:
    """Each result or error. No failure cuts another engine's call short."""

    async def outcome(work: Awaitable[T]) -> T | RaypoolError:
        try:
            return await work
        except RaypoolError as error:
            return error

    return await asyncio.gather(*map(outcome, asked))


def raise_first(members: Iterable[Member], results: Iterable[object]) -> None:
    """The error of an engine that still lives. A dead one's replacement catches up."""
    for member, result in zip(members, results, strict=True):
        if isinstance(result, RaypoolError) and member.is_alive:
            raise error_for(result.status, f"engine {member.index}: {result}")
