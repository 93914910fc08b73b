"""What each actor reports about itself, and the events that it counts for the supervisor."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    pass

_MAX_OBSERVATIONS, MAX_NOTES = 100_000, 10


@dataclass(frozen=True)
class Process:
    pid: int
    node: str
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class GraphStatus:
    graph_runs: int = 0
    eager_runs: int = 0
    graphs: Literal["ready", "compiling", "off", "failed"] = "off"
    eager_reason: str | None = None


class Note(NamedTuple):
    """A failure, for an operator to see."""

    time_s: float
    what: str
    detail: str


@dataclass
class Events:
    counts: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """By a metric's name and its labels."""
    observations: deque[tuple[float, tuple[str, ...]]] = field(
        default_factory=lambda: deque(maxlen=_MAX_OBSERVATIONS)
    )
    notes: deque[Note] = field(default_factory=lambda: deque(maxlen=MAX_NOTES))

    def count(self, *metric: str, by: int = 1) -> None:
        self.counts[metric] += by

    def observe(self, value: float, *metric: str) -> None:
        self.observations.append((value, metric))

    def note(self, time_s: float, what: str, detail: str) -> None:
        self.notes.append(Note(time_s, what, detail))

    def take(self) -> "Events":
        taken, empty = replace(self), Events()
        self.counts, self.observations, self.notes = empty.counts, empty.observations, empty.notes
        return taken
