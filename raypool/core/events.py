"""What a process has counted and timed since it last told the supervisor."""

from collections import Counter, deque
from dataclasses import dataclass, field

_MAX_OBSERVATIONS = 100_000


@dataclass
class Events:
    counts: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """By a metric's name and its labels."""
    observations: deque[tuple[float, tuple[str, ...]]] = field(
        default_factory=lambda: deque(maxlen=_MAX_OBSERVATIONS)
    )

    def count(self, *metric: str, by: int = 1) -> None:
        self.counts[metric] += by

    def observe(self, value: float, *metric: str) -> None:
        self.observations.append((value, metric))

    def take(self) -> "Events":
        taken, empty = Events(self.counts, self.observations), Events()
        self.counts, self.observations = empty.counts, empty.observations
        return taken
