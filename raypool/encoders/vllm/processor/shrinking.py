"""Learns how the processor will resize a video, so that each frame can shrink as it is decoded.

Ten minutes of 1080p are 4.8 GB of sampled frames, of which Qwen3-VL keeps 75 MB. The processor is
shown frames without data, and stopped when it asks torch to resize them.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

_BYTES_PER_VALUE = 4
"""The bytes per value of the processor's output: one float, or several copies of one byte."""
_ODD_FRAME = 37, 41, 3
"""A frame shape that every processor resizes."""


@dataclass(frozen=True)
class Resize:
    """The processor's resize, in a form that can be applied to one frame."""

    size: tuple[int, ...]
    mode: InterpolationMode
    antialias: bool

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        planes = torch.from_numpy(frame).permute(2, 0, 1)
        smaller = resize(planes, self.size, self.mode, antialias=self.antialias)
        return smaller.permute(1, 2, 0).contiguous().numpy()


class Plan(NamedTuple):
    """How to decode a video's frames: the resize to apply, and the memory that they will take."""

    resize: Resize | None
    """`None` unless the processor's resize makes the frames smaller."""
    nbytes: int
    """The size of the decoded frames or of the processor's output, whichever is larger."""


class _Stopped(BaseException):
    """Stops the processor. If it were an `Exception`, vLLM would report it as a failure."""


class _UntilResize(TorchFunctionMode):
    found: Resize | None = None
    planes = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.nn.functional.interpolate:
            return func(*args, **kwargs or {})
        mode, self.planes = InterpolationMode(kwargs["mode"]), prod(args[0].shape[:-2])
        self.found = Resize((*kwargs["size"],), mode, kwargs["antialias"])
        raise _Stopped


class Shrinker:
    """Plans how one video's frames shrink as they are decoded.

    The model's processor must resize all frames alike, before it does anything else.
    """

    def __init__(
        self, process: Callable[[Any, Mapping[str, Any]], object], settings: Mapping[str, Any]
    ) -> None:
        self._process, self._settings = process, settings
        self.has_resized = False

    @property
    def settings(self) -> Mapping[str, Any]:
        """The processor's settings, with resizing turned off if the frames are already resized."""
        if not self.has_resized:
            return self._settings
        own = {**(self._settings.get("videos_kwargs") or {}), "do_resize": False}
        return {**self._settings, "videos_kwargs": own}

    def plan(self, shape: Sequence[int], metadata: Mapping[str, Any]) -> Plan:
        """Plan the decoding of a video whose `shape` is `[frames, height, width, channels]`."""
        count, *full, channels = shape
        blank = torch.empty(shape, dtype=torch.uint8, device="meta")
        if not (whole := self._watch(blank, metadata)).found:
            return Plan(None, _BYTES_PER_VALUE * prod(shape))
        size = whole.found.size
        made = _BYTES_PER_VALUE * whole.planes * prod(size)
        if prod(size) < prod(full):
            # Off the CPU, transformers replaces Lanczos, so learn the filter from frames on the
            # CPU.
            small = np.zeros((count, *_ODD_FRAME), np.uint8)
            if on_cpu := self._watch(small, metadata).found:
                return Plan(replace(on_cpu, size=size), max(made, count * channels * prod(size)))
        return Plan(None, max(made, prod(shape)))

    def _watch(self, frames: Any, metadata: Mapping[str, Any]) -> _UntilResize:
        """Run the processor up to its first resize.

        Errors are ignored, as the real frames will raise any real error again.
        """
        with suppress(_Stopped, Exception), (watch := _UntilResize()):
            self._process((frames, metadata), self._settings)
        return watch
