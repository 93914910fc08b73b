"""Which weights the pool serves, while a trainer changes each engine's copy of them.

Transports and worker extensions write in many ways, so no call is taken at its word. After one,
the copies are measured, and new weights are served only once all engines have the same.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from raypool.protocol.media import TowerVersion

# vLLM's worker methods. Its routes of the same names only call them.
INIT, SHUTDOWN = "init_weight_transfer_engine", "shutdown_weight_transfer_engine"
START, START_DRAFT = "start_weight_update", "start_draft_weight_update"
UPDATE, FINISH, RELOAD = "update_weights", "finish_weight_update", "reload_weights"
CHECKSUM = "compute_weight_checksums"
_TRANSFER = {START, START_DRAFT, UPDATE, FINISH}
_UNDER_WAY = "a trainer has begun an update, and has not yet finished it or resumed"
State: TypeAlias = Literal["settled", "updating", "failed"]


@dataclass(frozen=True)
class Checksums:
    whole: str = ""
    tower: str = ""


HALF_LOADED = Checksums("half loaded")


@dataclass(frozen=True)
class WorkerCall:
    """A `collective_rpc`."""

    method: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    timeout_s: float | None = None
    engine: int | None = None
    """If it addresses one, which then ranks its workers as a server of its own does."""
    version: str | None = None
    """The trainer's name for the weights that it leaves."""

    @property
    def may_write(self) -> bool:
        return self.method not in (INIT, SHUTDOWN, CHECKSUM)


@dataclass(frozen=True)
class Fault:
    method: str
    cause: str
    before: str = ""
    """The method before it. An extension's update that is sent again repeats one of the two."""


@dataclass(eq=False)
class Copy:
    """One engine's weights."""

    engine: int
    checksums: Checksums | None = None
    """`None` if a call may have changed them since they were measured."""
    is_current: bool = False
    """It had the agreed weights when the pool last settled. Only such engines get requests."""
    writing: int = 0
    """Calls in flight."""
    opened: list[WorkerCall] = field(default_factory=list)
    """The calls of a transfer that has not finished: its start, and its last update."""
    is_written: bool = False
    is_whole: bool = False
    """A whole update has reached it since the pool last settled."""
    is_dropped: bool = False
    """By a sleep of level 2."""
    fault: Fault | None = None
    remains: Checksums | None = None
    """What a drop or a fault has left. Both are over once a later call has changed that."""
    last_method: str = ""
    version: str | None = None
    calls: Sequence[WorkerCall] = ()
    """Those of its last whole update."""
    idle_checksums: Checksums | None = None
    """From before it was last written."""

    def begin(self) -> None:
        self.writing, self.is_written, self.checksums = self.writing + 1, True, None

    def succeed(self, call: WorkerCall) -> None:
        self.writing, self.last_method = self.writing - 1, call.method
        self.version = self.version if call.version is None else call.version
        is_target = bool(self.opened) and self.opened[0].method == START
        if call.method == RELOAD or (call.method == FINISH and is_target):
            self.calls = [call] if call.method == RELOAD else [*self.opened, call]
            self.is_whole, self.is_dropped, self.fault = True, False, None
        elif self.fault and call.method in {self.fault.method, self.fault.before} - _TRANSFER:
            self.fault = None
        if call.method in (START, START_DRAFT):
            self.opened = [call]
        elif call.method == UPDATE:
            self.opened = [*self.opened[:1], call]
        elif call.method in (FINISH, RELOAD):
            self.opened = []

    def fail(self, call: WorkerCall, cause: str | None) -> None:
        """Without a cause, the call never reached the weights."""
        self.writing -= 1
        if cause is not None:
            self.fault = self.fault or Fault(call.method, cause, self.last_method)
            self.remains = None
            if call.method in {*_TRANSFER, RELOAD}:
                self.opened, self.is_whole = [], False

    def drop(self) -> None:
        self.is_dropped, self.is_written, self.checksums, self.remains = True, True, None, None

    def measure(self, checksums: Checksums) -> None:
        self.checksums = checksums
        if not self.is_written:
            self.idle_checksums = checksums
        if self.remains not in (None, checksums):
            self.is_dropped, self.fault = False, None
        self.remains = checksums if self.is_dropped or self.fault else None

    def is_due(self, is_paused: bool) -> bool:
        """To be measured. In a pause, an extension may make many calls, or free the memory."""
        if self.checksums or self.writing or self.opened:
            return False
        is_just_spoiled = (self.is_dropped or bool(self.fault)) and not self.remains
        return self.has_just_finished or is_just_spoiled or not (self.is_written and is_paused)

    @property
    def has_just_finished(self) -> bool:
        return self.is_whole and self.last_method in (FINISH, RELOAD)

    @property
    def has_new_weights(self) -> bool:
        is_changed = self.checksums not in (None, self.idle_checksums)
        return self.is_whole or (is_changed and not self.is_dropped)


class Weights:
    def __init__(self, first: Checksums, fixed_tower: str | None = None) -> None:
        """`fixed_tower` says why the encoders cannot follow a change of the tower, if so."""
        self._first, self._fixed_tower = first, fixed_tower
        self.agreed, self.updates, self.version = first, 0, "default"
        self.calls: Sequence[WorkerCall] = ()
        """Those of the last whole update."""
        self.state: State = "settled"
        self.detail: str | None = None
        self.rejections = 0
        """How many updates have failed though each of their calls went well."""
        self.is_addressed = False
        """The trainer calls the engines one by one, so some may not have had their turn."""

    @property
    def tower(self) -> TowerVersion:
        return "" if self.agreed.tower == self._first.tower else self.agreed.tower

    @property
    def trained(self) -> str | None:
        """The checksum of all the weights, unless they are those that the pool started with."""
        return None if self.agreed == self._first else self.agreed.whole

    def needs_all(self, copy: Copy, copies: Sequence[Copy]) -> bool:
        """Whether an update of this copy must send every weight, as no right one is left to keep.

        A new engine starts on the first weights, and only a current one can show that it is wrong.
        """
        if copy.opened and copy.opened[0].method == START_DRAFT:
            return False
        are_lost = self.trained is not None and not any(each.is_current for each in copies)
        return copy.is_dropped or are_lost

    def settle(self, copies: Sequence[Copy]) -> None:
        """Agree on the current copies' weights if they are the same, and admit all that have those.

        If every current engine has died, those that a trainer has written since take their place.
        """
        judged = [c for c in copies if c.is_current] or [c for c in copies if c.has_new_weights]
        self.state, self.detail = self._judge(judged)
        if self.state == "settled" and any(copy.writing for copy in copies):
            self.state, self.detail = "updating", _UNDER_WAY
        for copy in judged if self.state == "failed" else ():
            copy.is_whole = False
        if self.state != "settled":
            return
        whole = next((copy for copy in judged if copy.is_whole), None)
        for checksums in {copy.checksums for copy in judged if copy.checksums}:
            if whole or checksums != self.agreed:
                self.agreed, self.updates = checksums, self.updates + 1
                self.calls = whole.calls if whole else ()
        self.version = next((c.version for c in judged if c.version is not None), self.version)
        for copy in copies:
            if copy.checksums is not None:
                copy.is_current, copy.idle_checksums = copy.checksums == self.agreed, copy.checksums
                copy.is_written = copy.is_whole = copy.is_dropped = False
                copy.fault = copy.remains = copy.version = None

    def _judge(self, copies: Sequence[Copy]) -> tuple[State, str | None]:
        if all(copy.checksums == self.agreed for copy in copies):
            return "settled", None
        for copy in copies:
            if fault := copy.fault:
                return "failed", f"{fault.method} failed on engine {copy.engine}: {fault.cause}"
        if any(copy.is_dropped for copy in copies):
            return "updating", "a sleep of level 2 has dropped the weights"
        if any(copy.checksums in (None, HALF_LOADED) for copy in copies):
            return "updating", _UNDER_WAY
        if len({copy.checksums for copy in copies}) > 1:
            if self.is_addressed and not all(copy.is_whole for copy in copies):
                return "updating", "some engines have new weights, and others do not yet"
            return self._reject(copies, "the engines have ended with different weights")
        if self._fixed_tower and any(
            c.checksums and c.checksums.tower != self.agreed.tower for c in copies
        ):
            return self._reject(copies, f"it changes the tower, but {self._fixed_tower}")
        return "settled", None

    def _reject(self, copies: Sequence[Copy], cause: str) -> tuple[State, str | None]:
        self.rejections += 1
        for copy in copies:
            copy.fault, copy.remains = Fault(copy.last_method, cause), copy.checksums
        return self._judge(copies)
