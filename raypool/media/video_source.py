"""What every kind of video file offers to the code that samples it."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from raypool.config import MediaConfig
from raypool.errors import BadRequestError
from raypool.media.timeline import Timeline

Frame: TypeAlias = NDArray[np.uint8]
"""`[height, width, 3]`, in RGB."""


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
