"""What all of a pool's actors must agree on. The supervisor holds it."""

from collections import defaultdict
from dataclasses import dataclass, field

from raypool.protocol.media import TowerVersion
from raypool.protocol.training import Adapter, Rest
from raypool.training.weights import Checksums, Copy, Weights


@dataclass(frozen=True)
class Order:
    """One engine's part. The defaults are how it starts."""

    rest: Rest = field(default_factory=Rest)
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
    rests: defaultdict[int, Rest] = field(default_factory=lambda: defaultdict(Rest))
    """By engine."""
    adapters: dict[str, Adapter] = field(default_factory=dict)

    @property
    def failure(self) -> str | None:
        if self.weights.state != "failed":
            return None
        return f"the pool serves nothing until its weights are sent again: {self.weights.detail}"

    def order(self, copy: Copy) -> Order:
        """Only the agreed weights ever run. They change once every engine has left them."""
        weights, rest = self.weights, self.rests[copy.engine]
        is_held = bool(self.failure) or (copy.is_written and copy.checksums != weights.agreed)
        return Order(rest, is_held, self.failure, weights.updates, weights.version, weights.tower)
