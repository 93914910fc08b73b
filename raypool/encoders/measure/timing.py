"""Times several ways of doing one thing, in turns, so that a drift in speed affects all alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

import torch

_TURNS = 3


@dataclass(frozen=True)
class Spread:
    """The median, minimum and maximum of one figure over several turns."""

    median: float
    least: float
    most: float

    def __float__(self) -> float:
        return self.median


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def in_turns(
    ways: Mapping[str, Callable[[], object]], seconds: float, figure: Callable[[float], float]
) -> dict[str, Spread]:
    """Time each way for about `seconds` in all. `figure` maps seconds per call to the result."""
    for work in ways.values():
        _seconds_per_call(work, 0)  # the first call sets things up
    figures: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_TURNS):
        for name, work in ways.items():
            figures[name].append(figure(_seconds_per_call(work, seconds / _TURNS)))
    return {name: Spread(median(each), min(each), max(each)) for name, each in figures.items()}


def _seconds_per_call(work: Callable[[], object], seconds: float) -> float:
    calls, began = 0, time.perf_counter()
    while not calls or time.perf_counter() - began < seconds:
        work()
        synchronize()
        calls += 1
    return (time.perf_counter() - began) / calls
