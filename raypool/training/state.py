"""What all of a pool's actors must agree on. The supervisor holds it."""

from collections import defaultdict
from dataclasses import dataclass, field

from raypool.protocol.media import TowerVersion
from raypool.protocol.training import Adapter, PauseState
from raypool.training.weights import Checksums, Copy, Weights


@dataclass(frozen=True)
class EngineTarget:
    """One engine's part. The defaults are how it starts."""

    rest: PauseState = field(default_factory=PauseState)
    is_held: bool = False
    """Whatever trainers ask, it computes nothing, as its weights are not the agreed ones."""
    refusal: str | None = None
    updates: int = 0
    """When this changes, it clears its caches."""
    version: str = "default"
    tower: TowerVersion = ""


@dataclass
class Desired:
    weights: Weights = field(default_factory=lambda: Weights(Checksums()))
    rests: defaultdict[int, PauseState] = field(default_factory=lambda: defaultdict(PauseState))
    """By engine."""
    adapters: dict[str, Adapter] = field(default_factory=dict)

    @property
    def failure(self) -> str | None:
        if self.weights.state != "failed":
            return None
        return f"the pool serves nothing until its weights are sent again: {self.weights.detail}"

    def order(self, copy: Copy) -> EngineTarget:
        """Only the agreed weights ever run. They change once every engine has left them."""
        weights, rest = self.weights, self.rests[copy.engine]
        is_held = bool(self.failure) or (copy.is_written and copy.checksums != weights.agreed)
        return EngineTarget(
            rest, is_held, self.failure, weights.updates, weights.version, weights.tower
        )
