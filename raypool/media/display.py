"""Turns a decoded video frame into the picture that a player shows."""

from fractions import Fraction
from typing import cast

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from raypool.media.decode import Decoding, as_shown
from raypool.media.timeline import Frame

# Code points of ITU-T H.273.
_BT709, _UNSPECIFIED = 1, 2
_WIDE_PRIMARIES = (8, 9, 10, 11, 12, 22)
_HDR_TRANSFERS = (16, 18)
_PLAIN_TRANSFERS = (1, 4, 5, 6, 7, 8, 11, 12, 13, 14, 15, 17)
_PLAIN_PRIMARIES = (1, 4, 5, 6, 7)
_SAME_SHAPE = 0.01
"""A pixel aspect ratio this close to 1 counts as square. Scalers record ratios such as 1280:1281 to
make up for their rounding, and such a ratio is not worth a resize."""


class Display:
    """Converts the frames of one video to RGB: upright, with square pixels, and all of one size."""

    def __init__(
        self, first: av.VideoFrame, pixel_ratio: Fraction | None, background: Decoding | None
    ) -> None:
        """Without a `background`, a frame's alpha channel is ignored."""
        self._background = background
        # Each reformatter caches the tables of one conversion, which take seconds to build for HDR.
        self._reformatter, self._swapper = VideoReformatter(), VideoReformatter()
        self._stretch = float(pixel_ratio or 1)
        if abs(self._stretch - 1) < _SAME_SHAPE:
            self._stretch = 1
        # The matrix takes the stored point (x, y) to (a x + c y, b x + d y).
        matrix = first.side_data.get(Type.DISPLAYMATRIX)
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._is_turned = abs(b) > abs(a)
        self._flips = (b < 0, c < 0) if self._is_turned else (d < 0, a < 0)
        """Whether to reverse the rows, and whether to reverse the columns, after the turn."""
        width = max(1, round(first.width * self._stretch))
        self.size: tuple[int, int] = (
            (width, first.height) if self._is_turned else (first.height, width)
        )
        """The height and width of each picture."""
        self.is_plain = self._stretch == 1 and a * d >= b * c
        """Whether every frame so far has needed only a rotation and a colour conversion."""

    def __call__(self, frame: av.VideoFrame) -> Frame:
        pixels = self._in_rgb(frame)
        if self._stretch != 1:
            size = max(1, round(frame.width * self._stretch)), frame.height
            pixels = np.asarray(Image.fromarray(pixels).resize(size))
        if self._is_turned:
            pixels = pixels.swapaxes(0, 1)
        pixels = np.flip(pixels, [axis for axis in (0, 1) if self._flips[axis]])
        if pixels.shape[:2] != self.size:  # a shared window may be resized during a recording
            self.is_plain = False
            pixels = np.asarray(ImageOps.pad(Image.fromarray(pixels), self.size[::-1]))
        return np.require(pixels, requirements=("C", "W"))

    def _in_rgb(self, frame: av.VideoFrame) -> Frame:
        # These settings give OpenCV's pixels, and so stock vLLM's, bit for bit.
        converted = self._reformatter.reformat(
            frame, format="bgr24", interpolation="BICUBIC", **_colour_conversion(frame)
        )
        pixels = cast(Frame, self._swapper.reformat(converted, format="rgb24").to_ndarray())
        if not (has_alpha(frame) and self._background):
            return pixels
        alpha = frame.to_ndarray(format="rgba")[..., 3:]
        if alpha.min() == 255:
            return pixels
        image = Image.fromarray(np.concatenate([pixels, alpha], axis=2))
        shown = np.asarray(as_shown(image, self._background))
        self.is_plain &= np.array_equal(shown, pixels)
        return shown


def has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(each.is_alpha for each in frame.format.components)


def _colour_conversion(frame: av.VideoFrame) -> dict[str, int]:
    """Wide gamuts and HDR become BT.709. Other colours stay as they are."""
    primaries, transfer = frame.color_primaries, frame.color_trc
    if primaries not in _WIDE_PRIMARIES and transfer not in _HDR_TRANSFERS:
        return {}
    if transfer not in (*_HDR_TRANSFERS, *_PLAIN_TRANSFERS):
        # FFmpeg refuses to convert any other transfer function.
        frame.color_trc = _UNSPECIFIED
    return {
        "dst_color_primaries": primaries if primaries in _PLAIN_PRIMARIES else _BT709,
        "dst_color_trc": transfer if transfer in _PLAIN_TRANSFERS else _BT709,
    }
