"""What became of a job's input: every row is counted by its outcome, and the rest by a reason."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal, Self

from raypool.batch.rows import as_text

ANSWERED, CUT, FAILED = "a", "c", "f"
"""An output file's metadata has one of these letters for each row."""


def outcome_of(error: str | None, finish_reason: str | None) -> str:
    return FAILED if error else CUT if finish_reason == "length" else ANSWERED


@dataclass(frozen=True)
class Tally:
    """The counts of rows, errors, cut answers, items and cache hits in some part of a job."""

    rows: int = 0
    errors: int = 0
    cut: int = 0
    """Answers that ended at the limit on their length."""
    images: int = 0
    hits: int = 0

    @classmethod
    def of(cls, outcomes: Iterable[str]) -> Self:
        counts = Counter(outcomes)
        return cls(counts.total(), counts[FAILED], counts[CUT])

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: n + getattr(other, name) for name, n in asdict(self).items()})


@dataclass
class Skipped:
    """What a job does not read."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], str] = field(default_factory=dict)

    def add(self, unit: Literal["file", "line", "column", "cell"], reason: str, name: str) -> None:
        self.counts[unit, reason] += 1
        self.examples.setdefault((unit, reason), name)

    def describe(self) -> list[str]:
        lines = []
        for (unit, reason), count in self.counts.items():
            first = repr(as_text(self.examples[unit, reason]))
            which = f"{unit}, {first}" if count == 1 else f"{unit}s, such as {first}"
            lines.append(f"Skipped {count:,} {which}: {reason}.")
        return lines
