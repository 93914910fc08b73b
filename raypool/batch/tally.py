"""What became of a job's input: every row is counted by its outcome, and the rest by a reason."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, TypeVar

from raypool.batch.rows import as_text

T = TypeVar("T")
ANSWERED, CUT, FAILED, ABORTED = "a", "c", "f", "x"
"""The outcomes of a row. Only an earlier release stored rows that a pause had aborted."""


def outcome_of(error: str | None, finish_reason: str | None) -> str:
    return FAILED if error else {"length": CUT, "abort": ABORTED}.get(finish_reason or "", ANSWERED)


def in_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := [*islice(remaining, size)]:
        yield batch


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
