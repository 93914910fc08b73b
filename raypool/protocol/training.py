"""What trainers ask of engines: pauses, sleep, calls to their workers, and LoRA adapters.

Pause and sleep have the meanings that vLLM gives them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, get_args

from raypool.errors import BadRequestError
from raypool.protocol.media import TowerVersion

PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
WEIGHTS = "weights"
KV_CACHE = "kv_cache"
MEMORY = frozenset((WEIGHTS, KV_CACHE))
"""The parts of its GPU memory that an engine can give up."""


@dataclass(frozen=True)
class PauseState:
    """Whether trainers want one engine paused or asleep. It outlives the engine's actor."""

    is_paused: bool = False
    refuses_requests: bool = False
    """Whether the paused engine refuses new requests. If not, it queues them."""
    asleep: frozenset[str] = frozenset()
    """The parts of `MEMORY` that the engine has given up."""

    @property
    def is_stopped(self) -> bool:
        return self.is_paused or bool(self.asleep)


@dataclass(frozen=True)
class Pause:
    """A trainer's call to stop generating. `mode` says what becomes of running requests."""

    mode: PauseMode
    clear_cache: bool

    def __post_init__(self) -> None:
        _check("mode", self.mode, get_args(PauseMode))

    def after(self, state: PauseState) -> PauseState:
        return replace(state, is_paused=True, refuses_requests=self.mode != "keep")


@dataclass(frozen=True)
class Resume:
    """A trainer's call to end a pause. An engine that sleeps stays stopped."""

    def after(self, state: PauseState) -> PauseState:
        return PauseState(asleep=state.asleep)


@dataclass(frozen=True)
class Sleep:
    """A trainer's call to pause and free GPU memory."""

    level: int
    """Level 0 only pauses. Level 1 moves the weights to the host, and level 2 drops them."""
    mode: PauseMode
    reset_connector: bool

    def __post_init__(self) -> None:
        _check("level", self.level, (0, 1, 2))
        _check("mode", self.mode, get_args(PauseMode))

    def after(self, state: PauseState) -> PauseState:
        return replace(state, is_paused=True, asleep=MEMORY if self.level else state.asleep)


@dataclass(frozen=True)
class ReleaseKvCache:
    """A trainer's call to free the KV cache's memory, and keep the weights."""

    reset_connector: bool

    def after(self, state: PauseState) -> PauseState:
        return replace(state, asleep=state.asleep | {KV_CACHE})


@dataclass(frozen=True)
class WakeUp:
    """A trainer's call to take memory back. An engine resumes once it is wholly awake."""

    tags: tuple[str, ...] | None
    """The parts of the memory to take back, or `None` for all."""

    def __post_init__(self) -> None:
        for tag in self.tags or ():
            _check("tags", tag, (WEIGHTS, KV_CACHE, "scheduling"))

    def after(self, state: PauseState) -> PauseState:
        asleep = state.asleep.difference(MEMORY if self.tags is None else self.tags)
        return replace(state, asleep=asleep) if asleep else PauseState()


PauseChange: TypeAlias = Pause | Resume | Sleep | ReleaseKvCache | WakeUp


@dataclass(frozen=True)
class EngineTarget:
    """One engine's part of the desired state. An engine starts with the defaults."""

    pause: PauseState = field(default_factory=PauseState)
    is_held: bool = False
    """Whether the pool keeps the engine stopped, because its weights are not the agreed ones."""
    refusal: str | None = None
    """The error that every new request gets, after a failed update."""
    updates: int = 0
    """How many updates the pool has had. The engine clears its caches when this changes."""
    version: str = "default"
    tower: TowerVersion = ""


@dataclass(frozen=True)
class WorkerCall:
    """A trainer's call of a method of vLLM's workers, as in vLLM's `collective_rpc`."""

    method: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    timeout_s: float | None = None
    engine: int | None = None
    """The one engine to call, if not all. Its workers are then ranked as in a standalone server."""
    version: str | None = None
    """The trainer's name for the version of the weights after this call."""


@dataclass(frozen=True)
class Checksums:
    """The checksums of all of an engine's weights, and of its tower's alone."""

    whole: str = ""
    tower: str = ""


HALF_LOADED = Checksums("half loaded")
"""What an engine reports in the middle of a reload."""


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. The first four fields are those of `--lora-modules`."""

    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False
    id: int = 0
    """The id by which vLLM knows the adapter. The supervisor gives each load a new one."""
    digest: str = ""
    """A hash of the adapter's files."""
    changes_tower: bool = field(default=False, compare=False)
    """Whether it changes the tower or its connector. That is known once an engine has loaded it."""


def _check(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        known = ", ".join(map(str, choices))
        raise BadRequestError(f"{name} must be one of {known}; got {value!r}", param=name)
