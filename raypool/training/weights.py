"""The states of each engine's weights during an update, and which weights the pool serves.

Transports and worker extensions write weights in many ways, so no call is taken at its word. After
a call the weights are measured, and new weights are served only once all engines have the same.

    Unmeasured -> Settled -> Writing -> Written -> Proposed -> Settled
            measure     begin_call  end_call   measure    settle

A further call takes any state back to `Writing`. Every function here is pure.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from raypool.protocol.media import TowerVersion
from raypool.protocol.training import HALF_LOADED, Checksums, WorkerCall
from raypool.vllm_compat.names import Method

_TRANSFER = {Method.START, Method.START_DRAFT, Method.UPDATE, Method.FINISH}
_UNDER_WAY = "a trainer has begun an update, and has not yet finished it or resumed"
UpdateState: TypeAlias = Literal["settled", "updating", "failed"]


@dataclass(frozen=True)
class Fault:
    """A call that failed after it may have changed an engine's weights."""

    method: str
    cause: str
    previous_method: str = ""
    """The method called before the failed one. An extension's retry repeats one of the two."""


@dataclass(frozen=True)
class Update:
    """What trainers have done to one engine's weights since the pool last settled."""

    before: Checksums | None
    last_method: str = ""
    whole: tuple[WorkerCall, ...] = ()
    """The calls of a complete update, once one has reached the engine."""
    version: str | None = None
    is_dropped: bool = False
    """Whether a sleep of level 2 has discarded the weights."""
    fault: Fault | None = None
    remains: Checksums | None = None
    """The checksums left by a drop or a fault. Both are cleared once a later call changes these."""

    @property
    def is_damaged(self) -> bool:
        return self.is_dropped or self.fault is not None


@dataclass(frozen=True)
class Unmeasured:
    """The weights of a new engine, or of one on which the last update was just replayed."""

    checksums: ClassVar[None] = None
    update: ClassVar[None] = None


@dataclass(frozen=True)
class Settled:
    """Weights that no call has touched since the pool last settled."""

    checksums: Checksums
    update: ClassVar[None] = None


@dataclass(frozen=True)
class Writing:
    """Weights with a call in flight, or with a transfer that has started and not finished."""

    update: Update
    calls_in_flight: int
    transfer: tuple[WorkerCall, ...] = ()
    """The open transfer's start, and its latest `update_weights`."""
    checksums: ClassVar[None] = None


@dataclass(frozen=True)
class Written:
    """Weights that a call may have changed, and that are yet to be measured."""

    update: Update
    checksums: ClassVar[None] = None


@dataclass(frozen=True)
class Proposed:
    """Weights that were measured after a call, and wait for the other engines to have the same."""

    update: Update
    checksums: Checksums


EngineWeights: TypeAlias = Unmeasured | Settled | Writing | Written | Proposed


def may_write(call: WorkerCall) -> bool:
    return call.method not in (Method.INIT, Method.SHUTDOWN, Method.CHECKSUM)


def begin_call(weights: EngineWeights) -> Writing:
    if isinstance(weights, Writing):
        return replace(weights, calls_in_flight=weights.calls_in_flight + 1)
    return Writing(_update_of(weights), calls_in_flight=1)


def end_call(weights: EngineWeights, call: WorkerCall) -> EngineWeights:
    """The state after a call that succeeded."""
    assert isinstance(weights, Writing)
    transfer, fault = weights.transfer, weights.update.fault
    version = weights.update.version if call.version is None else call.version
    update = replace(weights.update, last_method=call.method, version=version)

    if call.method == Method.RELOAD:
        update = replace(update, whole=(call,), is_dropped=False, fault=None)
    elif call.method == Method.FINISH and _began_with(transfer, Method.START):
        update = replace(update, whole=(*transfer, call), is_dropped=False, fault=None)
    elif fault and call.method in {fault.method, fault.previous_method} - _TRANSFER:
        update = replace(update, fault=None)

    if call.method in (Method.START, Method.START_DRAFT):
        transfer = (call,)
    elif call.method == Method.UPDATE:
        transfer = (*transfer[:1], call)
    elif call.method in (Method.FINISH, Method.RELOAD):
        transfer = ()
    return _after_call(weights, update, transfer)


def fail_call(weights: EngineWeights, call: WorkerCall, cause: str | None) -> EngineWeights:
    """The state after a call that failed. Without a cause, the call never reached the weights."""
    assert isinstance(weights, Writing)
    update = weights.update
    if cause is None:
        return _after_call(weights, update, weights.transfer)
    fault = update.fault or Fault(call.method, cause, update.last_method)
    update = replace(update, fault=fault, remains=None)
    if call.method in {*_TRANSFER, Method.RELOAD}:  # the engine abandons the whole update
        return _after_call(weights, replace(update, whole=()), ())
    return _after_call(weights, update, weights.transfer)


def drop(weights: EngineWeights) -> EngineWeights:
    """The state after a sleep of level 2."""
    update = replace(_update_of(weights), is_dropped=True, remains=None)
    return replace(weights, update=update) if isinstance(weights, Writing) else Written(update)


def needs_measuring(weights: EngineWeights, is_paused: bool) -> bool:
    """Whether to read the checksums now.

    During a pause an extension may make many calls, or free the weights' memory. So the pool waits
    for the end of the pause, unless an update has just finished or has just done damage.
    """
    if not isinstance(weights, Written):
        return isinstance(weights, Unmeasured)
    update = weights.update
    has_finished = bool(update.whole) and update.last_method in (Method.FINISH, Method.RELOAD)
    return not is_paused or has_finished or (update.is_damaged and update.remains is None)


def measure(weights: EngineWeights, checksums: Checksums) -> Settled | Proposed:
    if (update := weights.update) is None:
        return Settled(checksums)
    if update.remains not in (None, checksums):
        update = replace(update, is_dropped=False, fault=None)
    return Proposed(replace(update, remains=checksums if update.is_damaged else None), checksums)


def forget_version(weights: EngineWeights) -> EngineWeights:
    """Drop an unfinished update's version, so that it cannot undo one that a trainer just set."""
    return _with(weights, replace(weights.update, version=None)) if weights.update else weights


@dataclass(frozen=True)
class PoolWeights:
    """The weights that the pool serves, and how the update under way is going."""

    first: Checksums
    agreed: Checksums
    fixed_tower: str | None = None
    """Why the encoders cannot follow a change of the tower, if they cannot."""
    updates: int = 0
    version: str = "default"
    last_update: tuple[WorkerCall, ...] = ()
    """The calls that brought the agreed weights, if they were a complete update."""
    state: UpdateState = "settled"
    detail: str | None = None
    rejections: int = 0
    """How many updates have failed although each of their calls succeeded."""
    is_addressed: bool = False
    """Whether the trainer calls the engines one by one, so some may not have had their turn."""

    @property
    def tower(self) -> TowerVersion:
        return "" if self.agreed.tower == self.first.tower else self.agreed.tower

    @property
    def trained(self) -> str | None:
        """The checksum of all the weights, unless they are those that the pool started with."""
        return None if self.agreed == self.first else self.agreed.whole

    def needs_all(self, weights: EngineWeights, is_any_current: bool) -> bool:
        """Whether an update of this engine must send every weight, as it has none worth keeping.

        A new engine starts with the pool's first weights. If the pool has been trained and no
        engine is current, nothing could reveal that a partial update left some of those in place.
        """
        if isinstance(weights, Writing) and _began_with(weights.transfer, Method.START_DRAFT):
            return False
        are_lost = self.trained is not None and not is_any_current
        return are_lost or bool(weights.update and weights.update.is_dropped)


class Agreement(NamedTuple):
    """The weights of the pool and of each engine, which `settle` takes and returns."""

    pool: PoolWeights
    engines: Mapping[int, EngineWeights]
    current: frozenset[int]
    """The engines that had the agreed weights when the pool last settled. Only they serve."""


def settle(before: Agreement) -> Agreement:
    """Adopt the current engines' weights if they all match, and admit every engine that has them.

    If every current engine has died, the engines that a trainer has since written take their place.
    """
    pool, engines, current = before
    judged = {index: weights for index, weights in engines.items() if index in current}
    judged = judged or {index: weights for index, weights in engines.items() if _is_new(weights)}
    state, detail = _judge(pool, judged)
    if state == "rejected":
        judged = {index: _rejected(weights, str(detail)) for index, weights in judged.items()}
        pool = replace(pool, rejections=pool.rejections + 1)
        state, detail = "failed", _first_fault(judged)
    if state == "failed":
        spoiled = {i: _with(w, replace(w.update, whole=())) for i, w in judged.items() if w.update}
        return Agreement(replace(pool, state=state, detail=detail), {**engines, **spoiled}, current)
    if state == "updating":
        return Agreement(replace(pool, state=state, detail=detail), engines, current)
    if any(isinstance(each, Writing) and each.calls_in_flight for each in engines.values()):
        return Agreement(replace(pool, state="updating", detail=_UNDER_WAY), engines, current)

    pool = _adopt(pool, [*judged.values()])
    settled = {index: Settled(w.checksums) for index, w in engines.items() if w.checksums}
    admitted = {index for index, weights in settled.items() if weights.checksums == pool.agreed}
    return Agreement(pool, {**engines, **settled}, current.difference(settled) | admitted)


def _judge(
    pool: PoolWeights, engines: Mapping[int, EngineWeights]
) -> tuple[UpdateState | Literal["rejected"], str | None]:
    found = {weights.checksums for weights in engines.values()}
    updates = [_update_of(weights) for weights in engines.values()]
    if found <= {pool.agreed}:
        return "settled", None
    if fault := _first_fault(engines):
        return "failed", fault
    if any(update.is_dropped for update in updates):
        return "updating", "a sleep of level 2 has dropped the weights"
    if found & {None, HALF_LOADED}:
        return "updating", _UNDER_WAY
    if len(found) > 1:
        if pool.is_addressed and not all(update.whole for update in updates):
            return "updating", "some engines have new weights, and others do not yet"
        return "rejected", "the engines have ended with different weights"
    if pool.fixed_tower and any(each and each.tower != pool.agreed.tower for each in found):
        return "rejected", f"it changes the tower, but {pool.fixed_tower}"
    return "settled", None


def _adopt(pool: PoolWeights, engines: Sequence[EngineWeights]) -> PoolWeights:
    """The pool's weights after these engines have been found to have the same weights."""
    updates = [weights.update for weights in engines if weights.update]
    whole = next((update.whole for update in updates if update.whole), ())
    version = next((each.version for each in updates if each.version is not None), pool.version)
    pool = replace(pool, state="settled", detail=None, version=version)
    checksums = engines[0].checksums if engines else None
    if checksums and (whole or checksums != pool.agreed):
        return replace(pool, agreed=checksums, updates=pool.updates + 1, last_update=whole)
    return pool


def _first_fault(engines: Mapping[int, EngineWeights]) -> str | None:
    for index, weights in engines.items():
        if weights.update and (fault := weights.update.fault):
            return f"{fault.method} failed on engine {index}: {fault.cause}"
    return None


def _rejected(weights: EngineWeights, cause: str) -> Proposed:
    assert weights.checksums is not None
    update = _update_of(weights)
    fault = Fault(update.last_method or "the update", cause)
    return Proposed(replace(update, fault=fault, remains=weights.checksums), weights.checksums)


def _is_new(weights: EngineWeights) -> bool:
    """Whether a trainer has given the engine new weights since the pool last settled."""
    if (update := weights.update) is None:
        return False
    is_changed = weights.checksums not in (None, update.before)
    return bool(update.whole) or (is_changed and not update.is_dropped)


def _after_call(
    weights: Writing, update: Update, transfer: tuple[WorkerCall, ...]
) -> EngineWeights:
    in_flight = weights.calls_in_flight - 1
    return Writing(update, in_flight, transfer) if in_flight or transfer else Written(update)


def _began_with(transfer: Sequence[WorkerCall], method: str) -> bool:
    return bool(transfer) and transfer[0].method == method


def _update_of(weights: EngineWeights) -> Update:
    return weights.update or Update(before=weights.checksums)


def _with(weights: EngineWeights, update: Update) -> EngineWeights:
    assert isinstance(weights, Writing | Written | Proposed)
    return replace(weights, update=update)
