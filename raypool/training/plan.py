"""Decides what to do next to bring the engines and encoders to the desired state. It is pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from raypool.protocol.training import WEIGHTS, Adapter, Sleep, WorkerCall
from raypool.training.state import (
    CATCHING_UP,
    Behind,
    Desired,
    EncoderState,
    EngineState,
    Observed,
    ServedAdapters,
)
from raypool.training.weights import Settled, needs_measuring, settle
from raypool.vllm_compat.names import Method


@dataclass(frozen=True)
class Follow:
    """Send an engine its target: its pause, its sleep, and whether its weights may run."""

    engine: int


@dataclass(frozen=True)
class Measure:
    """Read the checksums of an engine's weights."""

    engine: int


@dataclass(frozen=True)
class Settle:
    """Compare the engines' weights, and agree on them or fail the update."""


@dataclass(frozen=True)
class SetUpTransfer:
    """Repeat on a new engine the call with which the trainer set up its transport."""

    engine: int
    call: WorkerCall


@dataclass(frozen=True)
class Replay:
    """Repeat the last update on a new engine. `calls` is empty if only the trainer can do so."""

    engine: int
    calls: tuple[WorkerCall, ...]


@dataclass(frozen=True)
class LoadAdapter:
    """Give an engine an adapter, from the supervisor's copy."""

    engine: int
    adapter: Adapter


@dataclass(frozen=True)
class ServeAdapters:
    """Tell an engine which adapters to serve, so that it drops the others."""

    engine: int
    served: ServedAdapters


@dataclass(frozen=True)
class SetAsleep:
    """Put an encoder to sleep, or wake it."""

    encoder: int
    is_asleep: bool


@dataclass(frozen=True)
class LoadTower:
    """Bring encoders to the agreed tower.

    The supervisor keeps no copy of the tower, so the tower takes no room from the cache and is
    never lost with a node.
    """

    encoders: tuple[int, ...]
    source: int | None
    """The engine to copy the weights from, or `None` if only their version is new."""


@dataclass(frozen=True)
class Announce:
    """Say which of these actors get requests, and why each of the others does not."""

    engines: dict[int, Behind | None]
    encoders: dict[int, Behind | None]


Action: TypeAlias = (
    Follow
    | Measure
    | Settle
    | SetUpTransfer
    | Replay
    | LoadAdapter
    | ServeAdapters
    | SetAsleep
    | LoadTower
    | Announce
)


def plan(desired: Desired, observed: Observed, now_s: float) -> list[Action]:
    """The actions of the first step that has any. They may run at the same time.

    The list is empty once nothing more can be done.
    """
    return next(filter(None, _steps(desired, observed, now_s)), [])


def _steps(desired: Desired, observed: Observed, now_s: float) -> Iterator[list[Action]]:
    engines, encoders = observed.engines, observed.encoders
    idle = [engine for engine in engines if _is_idle(desired, engine)]
    # An engine that is pausing is left to that call, which ends with another plan.
    off_target = [e for e in engines if not e.changing and not is_on_target(desired, e)]

    # Stop or wake the engines first, because weights can be read only while they are awake.
    yield [Follow(e.index) for e in off_target if _must_stop_or_wake(desired, e)]

    # Find out which weights the pool has.
    yield [
        Measure(e.index) for e in idle if needs_measuring(e.weights, e.followed.pause.is_stopped)
    ]
    agreement = desired.agreement(engines)
    yield [Settle()] if settle(agreement) != agreement else []

    # Bring new engines to those weights, and every engine to the adapters.
    if transfer := desired.transfer:
        yield [SetUpTransfer(e.index, transfer) for e in idle if not e.has_transfer]
    yield [Replay(e.index, _replayable(desired)) for e in idle if _needs_replay(desired, e)]
    yield [LoadAdapter(e.index, a) for e in idle for a in _adapters_due(desired, e, now_s)[:1]]
    served = ((engine, _served(desired, engine)) for engine in engines)
    yield [ServeAdapters(engine.index, each) for engine, each in served if each != engine.served]

    # Take encoders with an old tower away from the router, and give them the agreed tower.
    outdated = [encoder for encoder in encoders if encoder.tower != desired.tower]
    yield _announce({}, {e.index: CATCHING_UP for e in outdated if e.behind is None})
    sleep = ((encoder, desired.are_asleep(encoder.sleeps_with)) for encoder in encoders)
    yield [SetAsleep(e.index, wanted) for e, wanted in sleep if wanted != e.is_asleep]
    due = [
        e for e in outdated if not e.is_asleep and (not e.failure or e.failure.retry_at_s <= now_s)
    ]
    yield _load_tower(desired, due, idle)

    # Only now let the engines run on their new weights, and send them requests.
    yield [Follow(engine.index) for engine in off_target]
    yield _announce(
        {e.index: now for e in engines if (now := _engine_behind(desired, e)) != e.behind},
        {e.index: now for e in encoders if (now := _encoder_behind(desired, e)) != e.behind},
    )


def is_on_target(desired: Desired, engine: EngineState) -> bool:
    return engine.followed == desired.target(engine) and not engine.is_off_target


def _must_stop_or_wake(desired: Desired, engine: EngineState) -> bool:
    target, followed = desired.target(engine), engine.followed
    is_newly_held = target.is_held and not followed.is_held
    return is_newly_held or engine.is_off_target or target.pause != followed.pause


def _is_idle(desired: Desired, engine: EngineState) -> bool:
    """Whether the engine's weights can be read or written now."""
    asleep = engine.followed.pause.asleep | desired.pauses[engine.index].asleep
    is_busy = engine.worker_calls or engine.is_off_target or isinstance(engine.changing, Sleep)
    return not is_busy and WEIGHTS not in asleep


def _needs_replay(desired: Desired, engine: EngineState) -> bool:
    was_tried = engine.replay is not None and engine.replay[0] == desired.weights.updates
    is_outdated = isinstance(engine.weights, Settled) and not engine.is_current
    return desired.weights.state == "settled" and is_outdated and not was_tried


def _replayable(desired: Desired) -> tuple[WorkerCall, ...]:
    """The last update's calls, if they read the weights from a disk.

    Any other call might wait for a trainer that is not sending, or join a later transfer.
    """
    calls = desired.weights.last_update
    if calls and calls[0].method == Method.RELOAD:
        is_from_disk = not calls[0].args and calls[0].kwargs.keys() <= {"weights_path"}
    else:
        is_from_disk = desired.transfer is not None
    return calls if is_from_disk else ()


def _adapters_due(desired: Desired, engine: EngineState, now_s: float) -> list[Adapter]:
    failures = engine.adapter_failures
    missing = (each for each in desired.adapters.values() if each not in engine.adapters)
    return [each for each in missing if each not in failures or failures[each].retry_at_s <= now_s]


def _served(desired: Desired, engine: EngineState) -> ServedAdapters:
    """An engine that lacks one adapter serves all the others."""
    lacking = {}
    for name, adapter in desired.adapters.items():
        if adapter in engine.adapter_failures:
            lacking[name] = engine.adapter_failures[adapter].cause
        elif adapter not in engine.adapters:
            when = "when its weights are awake and idle"
            lacking[name] = f"engine {engine.index} gets the adapter {name!r} {when}"
    return ServedAdapters(frozenset(engine.adapters & {*desired.adapters.values()}), lacking)


def _load_tower(desired: Desired, due: list[EncoderState], idle: list[EngineState]) -> list[Action]:
    same = [e for e in due if e.tower and e.tower.checksum == desired.tower.checksum]
    if same:
        return [LoadTower(tuple(encoder.index for encoder in same), source=None)]
    sources = [engine for engine in idle if engine.weights.checksums == desired.weights.agreed]
    if due and sources and desired.tower_names:
        return [LoadTower(tuple(encoder.index for encoder in due), sources[0].index)]
    return []


def _engine_behind(desired: Desired, engine: EngineState) -> Behind | None:
    if not engine.is_current:
        if engine.replay is None:
            return Behind("it waits for the end of a sleep or of an update")
        cause = f"it lacks the current weights ({engine.replay[1]}); send them again"
        return Behind(cause, is_stranded=True)
    tried = engine.adapters | engine.adapter_failures.keys()
    if not tried.issuperset(desired.adapters.values()):
        return Behind("it gets its adapters when its weights are awake and idle")
    return None if engine.followed == desired.target(engine) else engine.behind


def _encoder_behind(desired: Desired, encoder: EncoderState) -> Behind | None:
    if encoder.tower == desired.tower:
        return None
    if encoder.failure:
        return Behind(f"it could not load the tower's current weights: {encoder.failure.cause}")
    if encoder.is_asleep:
        return encoder.behind
    return Behind("it lacks the tower's current weights, and no engine can give them")


def _announce(
    engines: dict[int, Behind | None], encoders: dict[int, Behind | None]
) -> list[Action]:
    return [Announce(engines, encoders)] if engines or encoders else []
