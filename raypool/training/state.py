"""The state that trainers want the pool in, and the state that each actor is known to be in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raypool.errors import WakeError
from raypool.protocol.media import TowerVersion
from raypool.protocol.training import (
    WEIGHTS,
    Adapter,
    Checksums,
    EngineTarget,
    PauseChange,
    PauseState,
    WorkerCall,
)
from raypool.training.weights import Agreement, EngineWeights, PoolWeights, Unmeasured

RETRY_AFTER_S = 15
"""How long to wait before retrying a failed load of a tower or an adapter. Each try reads it
all."""


class Behind(NamedTuple):
    """Why an actor that runs gets no requests."""

    cause: str
    is_stranded: bool = False
    """Whether the actor stays behind until a trainer acts. No request should then wait for it."""


CATCHING_UP = Behind("it is being brought up to date")


class LoadFailure(NamedTuple):
    """Why an actor could not load a tower or an adapter, and when it may try again."""

    cause: str
    retry_at_s: float


class TowerWeights(NamedTuple):
    """The weights of an encoder's tower."""

    version: TowerVersion
    checksum: str


class ServedAdapters(NamedTuple):
    """The adapters that an engine serves, and by name the error for each one that it lacks."""

    loaded: frozenset[Adapter]
    lacking: dict[str, str]


@dataclass
class EngineState:
    """What the supervisor knows about one engine's actor. A replacement starts with a new one."""

    index: int
    weights: EngineWeights = field(default_factory=Unmeasured)
    is_current: bool = False
    """Whether the engine had the agreed weights when the pool last settled."""
    followed: EngineTarget = field(default_factory=EngineTarget)
    """The last target that the engine reached."""
    is_off_target: bool = False
    """Whether a pause, a sleep or a failed wake has since moved the engine from that target."""
    changing: PauseChange | None = None
    """A pause or sleep in progress. It may last as long as the engine's requests do."""
    wake_error: WakeError | None = None
    worker_calls: int = 0
    """The worker calls in flight. One may block the engine's core until the trainer makes
    another."""
    has_transfer: bool = False
    """Whether the engine has set up the trainer's transport."""
    replay: tuple[int, str] | None = None
    """The number of the last update that was replayed here, and the cause if that did not help."""
    adapters: set[Adapter] = field(default_factory=set)
    adapter_failures: dict[Adapter, LoadFailure] = field(default_factory=dict)
    served: ServedAdapters | None = None
    """What the engine was last told to serve, or `None` if it must be told again."""
    behind: Behind | None = CATCHING_UP


@dataclass
class EncoderState:
    """What the supervisor knows about one encoder's actor."""

    index: int
    tower: TowerWeights | None
    """`None` after a load that failed, which may have left parts of two versions."""
    sleeps_with: tuple[int, ...] = ()
    """The engines whose GPUs the encoder uses. It sleeps when they all do."""
    is_asleep: bool = False
    failure: LoadFailure | None = None
    behind: Behind | None = CATCHING_UP


@dataclass(frozen=True)
class Observed:
    """The engines and encoders that run now."""

    engines: Sequence[EngineState]
    encoders: Sequence[EncoderState]


@dataclass
class Desired:
    """What all of a pool's actors must agree on. It outlives each of them."""

    weights: PoolWeights = field(default_factory=lambda: PoolWeights(Checksums(), Checksums()))
    pauses: defaultdict[int, PauseState] = field(default_factory=lambda: defaultdict(PauseState))
    """By the engine's index."""
    adapters: dict[str, Adapter] = field(default_factory=dict)
    transfer: WorkerCall | None = None
    """The call that set up the trainer's transport, if a new engine can repeat it alone."""
    tower_names: tuple[str, ...] | None = None
    """The model's tensors that the encoders hold, or `None` if they cannot follow an update."""
    first_tower: str = ""
    """The checksum of the tower that the encoders started with."""

    @property
    def failure(self) -> str | None:
        if self.weights.state != "failed":
            return None
        return f"the pool serves nothing until its weights are sent again: {self.weights.detail}"

    @property
    def tower(self) -> TowerWeights:
        return TowerWeights(self.weights.tower, self.weights.tower or self.first_tower)

    def target(self, engine: EngineState) -> EngineTarget:
        """The state that this engine should be in.

        An engine runs only on the agreed weights, and the agreed weights change only once every
        engine has stopped.
        """
        pool, own = self.weights, engine.weights
        is_held = bool(self.failure) or (own.update is not None and own.checksums != pool.agreed)
        pause = self.pauses[engine.index]
        return EngineTarget(pause, is_held, self.failure, pool.updates, pool.version, pool.tower)

    def are_asleep(self, engines: Sequence[int]) -> bool:
        """Whether all these engines have given up their weights' memory. False if there is none."""
        return bool(engines) and all(WEIGHTS in self.pauses[index].asleep for index in engines)

    def agreement(self, engines: Sequence[EngineState]) -> Agreement:
        weights = {engine.index: engine.weights for engine in engines}
        current = frozenset(engine.index for engine in engines if engine.is_current)
        return Agreement(self.weights, weights, current)
