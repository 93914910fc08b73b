"""What a frame sampler sees of any video: frames at the constant rate that vLLM assumes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from raypool.config import MediaConfig
from raypool.errors import BadRequestError

_TOLERANCE_S = 0.05
"""How far a frame may be from its place on the grid. Prompts give times to a tenth of a second."""
_ROUNDING_S = 0.001
"""The rounding error of a frame's time, since many containers count in milliseconds."""
_MAX_RATE = 60

Frame: TypeAlias = NDArray[np.uint8]
"""`[height, width, 3]`, in RGB."""


@dataclass(frozen=True)
class Timeline:
    """A video as a player would show it at a constant rate.

    Each step of the grid is a tick. If the file's frames are evenly spaced, tick `n` shows frame
    `n`. Otherwise a frame is held for as many ticks as it stays on the screen.
    """

    rate: float
    """Ticks per second."""
    length: int
    """The number of ticks."""
    first_ticks: NDArray[np.int64]
    """For each of the file's frames, the tick at which it appears."""

    @classmethod
    def fit(
        cls, times_s: Sequence[float] | NDArray[np.float64], end_s: float, stated_rate: float = 0
    ) -> Self:
        """Fit a grid to the frames' times, which are in order. The last frame ends at `end_s`."""
        times, seconds = np.asarray(times_s) - times_s[0], end_s - times_s[0]
        numbers = np.arange(count := len(times))
        mean_rate = (count - 1) / times[-1] if times[-1] else 1 / (seconds or 1)
        for rate in filter(None, (stated_rate, float(mean_rate))):
            if max(_error_s(numbers, rate, times), seconds - count / rate) <= _TOLERANCE_S:
                return cls(rate, count, numbers)
        # Find the lowest whole rate at which each frame has its own tick, at or near its time.
        for tolerance_s, rate in product((_ROUNDING_S, _TOLERANCE_S), range(1, _MAX_RATE + 1)):
            ticks = np.rint(times * rate).astype(np.int64)
            if np.diff(ticks).all() and _error_s(ticks, rate, times) <= tolerance_s:
                break
        return cls(float(rate), max(int(ticks[-1]) + 1, round(seconds * rate)), ticks)

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    @property
    def is_even(self) -> bool:
        """Whether each tick has a frame of its own."""
        return np.array_equal(self.first_ticks, np.arange(self.length))

    def frames_at(self, ticks: Sequence[int]) -> list[int]:
        """The numbers of the file's frames that are on the screen at these ticks."""
        return (np.searchsorted(self.first_ticks, ticks, side="right") - 1).tolist()


def _error_s(ticks: NDArray[np.int64], rate: float, times: NDArray[np.float64]) -> float:
    return float(np.abs(ticks / rate - times).max())


class VideoSource(Protocol):
    """A video whose times and size are known, and whose frames are decoded on demand."""

    timeline: Timeline
    size: tuple[int, int]
    """The height and width of each frame."""

    def frames(self, numbers: Sequence[int]) -> Iterator[Frame]:
        """Decode the frames with these numbers, which must be in rising order."""
        ...


def check_frame_size(width: int, height: int, limits: MediaConfig) -> None:
    for name in ("max_image_pixels", "max_frame_pixels"):
        if width * height > (limit := getattr(limits, name)):
            raise BadRequestError(f"a frame has more pixels than media.{name} ({limit:,})")
