"""Reads an animated WebP as a video. FFmpeg cannot, so Pillow does."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import accumulate

import numpy as np
from PIL import Image

from raypool.config import MediaConfig
from raypool.media.containers import check_length
from raypool.media.decode import Media, as_shown
from raypool.media.multiframe import webp_delays_ms
from raypool.media.timeline import Frame, Timeline, check_frame_size

_DEFAULT_MS, _SHORTEST_MS = 100, 11
"""Browsers show a frame for `_DEFAULT_MS` if its stated duration is under `_SHORTEST_MS`."""
_FLAGS_AT, _HAS_ALPHA = 20, 0x10


class Animation:
    """A `VideoSource` for a WebP file."""

    def __init__(self, media: Media, limits: MediaConfig) -> None:
        self._media = media
        image = self._open()
        check_frame_size(*image.size, limits)
        height, width, _ = self._shown(image).shape
        self.size = height, width
        delays_ms = [*webp_delays_ms(media.data)] or [_DEFAULT_MS]
        delays_s = [(ms if ms >= _SHORTEST_MS else _DEFAULT_MS) / 1000 for ms in delays_ms]
        *times_s, end_s = accumulate(delays_s, initial=0.0)
        self.timeline = Timeline.fit(times_s, end_s, 1 / delays_s[0])
        check_length(self.timeline.seconds, limits)

    def frames(self, numbers: Sequence[int]) -> Iterator[Frame]:
        image = self._open()
        for number in numbers:
            while image.tell() < number:  # a frame is drawn over the frames before it
                image.load()
                self._media.on_frame()
                image.seek(image.tell() + 1)
            yield self._shown(image)

    def _open(self) -> Image.Image:
        file = bytearray(self._media.data)
        if file[12:16] == b"VP8X":
            # WebP writers leave the alpha flag unset if only the canvas is transparent. Without the
            # flag, the canvas would be black.
            file[_FLAGS_AT] |= _HAS_ALPHA
        return Image.open(BytesIO(file), formats=["WEBP"])

    def _shown(self, image: Image.Image) -> Frame:
        return np.array(as_shown(image, self._media.decoding.in_rgb()))
