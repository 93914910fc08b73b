"""Reads as videos the animations that FFmpeg cannot: WebP, and AVIF with transparency."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import accumulate

import numpy as np
from av import VideoStream
from av.container import InputContainer
from PIL import Image

from raypool.config import MediaConfig
from raypool.media.containers import check_length, open_container
from raypool.media.decode import Media, as_shown
from raypool.media.multiframe import is_animated, is_webp, webp_delays_ms
from raypool.media.timeline import Frame, Timeline, check_frame_size

_DEFAULT_MS, _SHORTEST_MS = 100, 11
"""Browsers show a frame for `_DEFAULT_MS` if its stated duration is under `_SHORTEST_MS`."""
_FLAGS_AT, _HAS_ALPHA = 20, 0x10


def needs_pillow(file: bytes) -> bool:
    """Whether this video must be read as an `Animation`."""
    if file[4:8] != b"ftyp" or not is_animated(file):
        return is_webp(file)
    with open_container(file) as container:
        return [track.format.name[:4] for track in _moving_tracks(container)][1:] == ["gray"]


class Animation:
    """A `VideoSource` that decodes with Pillow."""

    def __init__(self, media: Media, limits: MediaConfig) -> None:
        self._media = media
        image = self._open()
        check_frame_size(*image.size, limits)
        height, width, _ = self._shown(image).shape
        self.size = height, width
        delays_s = (_webp_delays_s if is_webp(media.data) else _avif_delays_s)(media.data)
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
        return Image.open(BytesIO(file), formats=["WEBP", "AVIF"])

    def _shown(self, image: Image.Image) -> Frame:
        return np.array(as_shown(image, self._media.decoding.in_rgb()))


def _moving_tracks(container: InputContainer) -> list[VideoStream]:
    """An AVIF's colour track, and then its alpha track if it has one. Its stills are left out."""
    return [track for track in container.streams.video if track.frames > 1]


def _avif_delays_s(file: bytes) -> list[float]:
    with open_container(file) as container:
        track = _moving_tracks(container)[0]
        ticks = [packet.duration or 1 for packet in container.demux(track) if packet.size]
        return [float(each * (track.time_base or 1)) for each in ticks]


def _webp_delays_s(file: bytes) -> list[float]:
    delays_ms = [*webp_delays_ms(file)] or [_DEFAULT_MS]
    return [(ms if ms >= _SHORTEST_MS else _DEFAULT_MS) / 1000 for ms in delays_ms]
