"""Training's handles on the engines and encoders, which pair each actor with its known state."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar, TypeVarTuple

from raypool.encoders.actor import Encoder
from raypool.engine.actor import Engine
from raypool.errors import RaypoolError, UnavailableError, WakeError, error_for
from raypool.protocol.media import ObjectRef
from raypool.protocol.training import KV_CACHE, PauseChange, WorkerCall
from raypool.training.plan import is_on_target
from raypool.training.state import (
    RETRY_AFTER_S,
    Behind,
    Desired,
    EncoderState,
    EngineState,
    LoadFailure,
    TowerWeights,
)

logger = logging.getLogger(__name__)
T = TypeVar("T")
Args = TypeVarTuple("Args")


class LiveActor(Protocol):
    """One actor, from its start to its death. Its replacement is a different `LiveActor`."""

    @property
    def index(self) -> int: ...

    @property
    def is_alive(self) -> bool: ...

    async def call(self, method: Callable[[Any, *Args], Awaitable[T]], *args: *Args) -> T: ...

    def submit(self, method: Callable[[Any, *Args], Awaitable[object]], *args: *Args) -> ObjectRef:
        """Start a call whose result another actor takes from the object store."""

    def fail(self, cause: str) -> None:
        """Have the actor replaced, unless it is already dead."""

    def set_behind(self, behind: Behind | None) -> None: ...

    def set_asleep(self, is_asleep: bool) -> None: ...


class LiveActors(Protocol):
    """What training needs of the supervisor."""

    def live_engines(self) -> Sequence[LiveActor]: ...

    def live_encoders(self) -> Sequence[tuple[LiveActor, EncoderState]]:
        """Each encoder with the state in which it started."""

    async def update_router(self) -> None:
        """Tell the router the tower's version and the encoders that have it, if either is new."""

    def note_failure(self, what: str, detail: str) -> None: ...


class TrackedEngine:
    """An engine's actor and its state. Each method makes a call, and records its effect."""

    def __init__(self, actor: LiveActor, state: EngineState, desired: Desired) -> None:
        self.actor, self.state, self._desired = actor, state, desired
        self._following = asyncio.Lock()

    @property
    def index(self) -> int:
        return self.state.index

    async def call(self, method: Callable[[Engine, *Args], Awaitable[T]], *args: *Args) -> T:
        try:
            return await self.actor.call(method, *args)
        except UnavailableError as error:
            self.actor.fail(str(error))
            raise

    async def call_workers(self, call: WorkerCall, needs_all: bool = False) -> list[Any]:
        place = self.index if call.engine is None else 0
        self.state.worker_calls += 1
        try:
            return await self.call(Engine.call_workers, call, place, needs_all)
        finally:
            self.state.worker_calls -= 1

    async def change_pause(self, change: PauseChange) -> None:
        """Make the part of a change that happens once, such as aborting the running requests."""
        state, pauses = self.state, self._desired.pauses
        # Without the lock, a target with the old pause could resume the engine.
        async with self._following:
            before = pauses[self.index]
            after = change.after(before)
            state.changing = change
            # The engine does not count as asleep yet, as requests that it waits for need encoders.
            pauses[self.index] = replace(after, asleep=before.asleep)
            try:
                await self.call(Engine.change_pause, change)
            except RaypoolError:
                after = before if self.actor.is_alive else after
                raise
            finally:
                pauses[self.index] = after
                state.changing = None
                state.is_off_target = True
            asleep = state.followed.pause.asleep | after.asleep  # only `follow` wakes an engine
            pause = replace(state.followed.pause, asleep=asleep)
            state.followed = replace(state.followed, pause=pause)

    async def follow(self) -> None:
        """Send the engine its target.

        An engine that fails to reach it is replaced, unless the engine only failed to wake.
        """
        state, desired = self.state, self._desired
        if is_on_target(desired, state) and not state.changing:
            return
        async with self._following:
            target = desired.target(state)
            try:
                await self.call(Engine.follow, target)
            except WakeError as error:
                asleep = state.followed.pause.asleep | {KV_CACHE}
                desired.pauses[self.index] = replace(target.pause, is_paused=True, asleep=asleep)
                state.wake_error = error
                state.is_off_target = True
                logger.warning("Engine %d: %s", self.index, error)
            except RaypoolError as error:
                self.actor.fail(f"it could not pause or resume: {error}")
            else:
                state.followed = target
                state.is_off_target = False


class TrackedEncoder:
    """An encoder's actor and its state. Each method makes a call, and records its effect."""

    def __init__(self, actor: LiveActor, state: EncoderState) -> None:
        self.actor, self.state = actor, state

    async def set_asleep(self, is_asleep: bool) -> None:
        self.actor.set_asleep(True)  # it takes no batch while it falls asleep or wakes
        try:
            await self.actor.call(Encoder.set_asleep, is_asleep)
        except RaypoolError as error:
            self.actor.fail(f"it could not sleep or wake: {error}")
        else:
            self.state.is_asleep = is_asleep
            self.actor.set_asleep(is_asleep)

    async def load_tower(self, tower: TowerWeights, weights: ObjectRef | None) -> None:
        try:
            await self.actor.call(Encoder.load_tower, tower.version, tower.checksum, weights)
        except RaypoolError as error:
            self.state.tower = None
            self.state.failure = LoadFailure(str(error), time.monotonic() + RETRY_AFTER_S)
        else:
            self.state.tower = tower
            self.state.failure = self.state.behind = None
            self.actor.set_behind(None)


async def outcomes(calls: Iterable[Awaitable[T]]) -> list[T | RaypoolError]:
    """The result or the error of each call. One engine's failure cuts no other call short."""

    async def outcome(call: Awaitable[T]) -> T | RaypoolError:
        try:
            return await call
        except RaypoolError as error:
            return error

    return await asyncio.gather(*map(outcome, calls))


def raise_first(engines: Iterable[TrackedEngine], results: Iterable[object]) -> None:
    """Raise the first error of an engine that still lives. A dead one's replacement catches up."""
    for engine, result in zip(engines, results, strict=True):
        if isinstance(result, RaypoolError) and engine.actor.is_alive:
            raise error_for(result.status, f"engine {engine.index}: {result}")
