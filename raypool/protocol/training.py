"""What trainers ask of engines: pauses, sleep, calls to their workers, and LoRA adapters."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from raypool.errors import BadRequestError

if TYPE_CHECKING:
    pass


PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
WEIGHTS, KV_CACHE = "weights", "kv_cache"
MEMORY = frozenset((WEIGHTS, KV_CACHE))


@dataclass(frozen=True)
class PauseState:
    """What trainers have asked of one engine. It outlives the engine's actor."""

    is_paused: bool = False
    refuses: bool = False
    """New requests, which it otherwise queues."""
    asleep: frozenset[str] = frozenset()
    """The parts of `MEMORY` that it has given up."""

    @property
    def is_resting(self) -> bool:
        return self.is_paused or bool(self.asleep)


@dataclass(frozen=True)
class Pause:
    mode: PauseMode
    clear_cache: bool

    def __post_init__(self) -> None:
        _check("mode", self.mode, get_args(PauseMode))

    def after(self, rest: PauseState) -> PauseState:
        return replace(rest, is_paused=True, refuses=self.mode != "keep")


@dataclass(frozen=True)
class Resume:
    def after(self, rest: PauseState) -> PauseState:
        return PauseState(asleep=rest.asleep)


@dataclass(frozen=True)
class Sleep:
    level: int
    """0 only pauses. 1 moves the weights to the host, and 2 drops them."""
    mode: PauseMode
    reset_connector: bool

    def __post_init__(self) -> None:
        _check("level", self.level, (0, 1, 2))
        _check("mode", self.mode, get_args(PauseMode))

    def after(self, rest: PauseState) -> PauseState:
        return replace(rest, is_paused=True, asleep=MEMORY if self.level else rest.asleep)


@dataclass(frozen=True)
class ReleaseKvCache:
    reset_connector: bool

    def after(self, rest: PauseState) -> PauseState:
        return replace(rest, asleep=rest.asleep | {KV_CACHE})


@dataclass(frozen=True)
class WakeUp:
    tags: tuple[str, ...] | None

    def __post_init__(self) -> None:
        for tag in self.tags or ():
            _check("tags", tag, (WEIGHTS, KV_CACHE, "scheduling"))

    def after(self, rest: PauseState) -> PauseState:
        """An engine that is wholly awake resumes."""
        asleep = rest.asleep.difference(MEMORY if self.tags is None else self.tags)
        return replace(rest, asleep=asleep) if asleep else PauseState()


PauseChange: TypeAlias = Pause | Resume | Sleep | ReleaseKvCache | WakeUp


def _check(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        known = ", ".join(map(str, choices))
        raise BadRequestError(f"{name} must be one of {known}; got {value!r}", param=name)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. The first four fields are those of `--lora-modules`."""

    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False
    id: int = 0
    """vLLM's, which the supervisor assigns. Each load gets a new one."""
    digest: str = ""
    """Of its files."""
