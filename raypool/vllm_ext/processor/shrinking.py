"""Resizes a video's frames as they are decoded, so that only one is ever held at its full size.

Ten minutes of 1080p are 4.8 GB of sampled frames, of which Qwen3-VL keeps 75 MB. The processor is
shown frames without data, and stopped when it asks torch to resize them. That very resize then runs
on each frame, inside vLLM's own loop over the file.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

_SIDES = cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH


@dataclass(frozen=True)
class _Resize:
    size: tuple[int, ...]
    mode: InterpolationMode
    antialias: bool


class _Stopped(BaseException):
    """No `Exception`, or vLLM would report it as the processor's failure."""


class _UntilResize(TorchFunctionMode):
    found: _Resize | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.nn.functional.interpolate:
            return func(*args, **kwargs or {})
        mode = InterpolationMode(kwargs["mode"])
        self.found = _Resize((*kwargs["size"],), mode, kwargs["antialias"])
        raise _Stopped


class _Resized:
    """An OpenCV capture with smaller frames."""

    def __init__(self, capture: cv2.VideoCapture, how: _Resize) -> None:
        self._capture, self._how = capture, how

    def __getattr__(self, name: str) -> Any:
        return getattr(self._capture, name)

    def get(self, name: int) -> float:
        return self._how.size[_SIDES.index(name)] if name in _SIDES else self._capture.get(name)

    def retrieve(self) -> tuple[bool, np.ndarray | None]:
        has_frame, frame = self._capture.retrieve()
        if not has_frame:
            return False, None
        planes, how = torch.from_numpy(frame).permute(2, 0, 1), self._how
        smaller = resize(planes, how.size, how.mode, antialias=how.antialias)
        return True, smaller.permute(1, 2, 0).contiguous().numpy()


class Shrinker:
    """For one video, whose processor resizes all frames alike before it does anything else."""

    def __init__(
        self, process: Callable[[Any, Mapping[str, Any]], object], settings: Mapping[str, Any]
    ) -> None:
        self._process, self._settings = process, settings
        self._how: _Resize | None = None

    @property
    def settings(self) -> Mapping[str, Any]:
        """The processor's, for the frames that were read."""
        if self._how is None:
            return self._settings
        own = {**self._settings.get("videos_kwargs", {}), "do_resize": False}
        return {**self._settings, "videos_kwargs": own}

    def loader(self, base: Any, check_bytes: Callable[[int], None]) -> Any:
        """One that samples as `base` does. `check_bytes` may refuse what it is about to hold."""
        shrinker, sources = self, []

        class Loader(type(base)):  # type: ignore[misc]
            @classmethod
            def compute_frames_index_to_sample(cls, source: Any, *args: Any, **kwargs: Any) -> Any:
                sources.append(source)
                return super().compute_frames_index_to_sample(source, *args, **kwargs)

            @classmethod
            def read_frames(cls, capture: Any, wanted: list[int], **kwargs: Any) -> Any:
                full, count = [int(capture.get(side)) for side in _SIDES], len({*wanted})
                read = super().read_frames

                def resize_for(indices: list[int]) -> _Resize | None:
                    metadata = cls.create_hf_metadata(sources[-1], indices, "opencv")
                    return shrinker._resize_for((len(indices), *full, 3), metadata)

                def read_as(how: _Resize | None) -> Any:
                    shrinker._how, (height, width) = how, how.size if how else full
                    check_bytes(count * height * width * 3)
                    return read(_Resized(capture, how) if how else capture, wanted, **kwargs)

                frames, found = read_as(planned := resize_for(sorted({*wanted})))
                # A header may count frames that are not there, and fewer frames may be larger.
                if planned and 0 < len(found) < count and (how := resize_for(found)) != planned:
                    capture.set(cv2.CAP_PROP_POS_FRAMES, 0)
                    return read_as(how)
                return frames, found

        return Loader()

    def _resize_for(self, shape: tuple[int, ...], metadata: Mapping[str, Any]) -> _Resize | None:
        """Nothing unless it makes them smaller. A real error comes again, with the real frames."""
        frames = torch.empty(shape, dtype=torch.uint8, device="meta")
        with suppress(_Stopped, Exception), (watch := _UntilResize()):
            self._process((frames, metadata), self._settings)
        is_smaller = watch.found and np.prod(watch.found.size) < np.prod(shape[1:3])
        return watch.found if is_smaller else None
