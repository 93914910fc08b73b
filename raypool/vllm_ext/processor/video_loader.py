"""vLLM's own sampling and loop over a video file, with a say in each frame as it is decoded."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import cv2
import numpy as np
from vllm.multimodal.video import Qwen2VLVideoBackend, Qwen3VLVideoBackend, VideoBackend

from raypool.vllm_ext.processor.shrinking import Plan, Resize, Shrinker

_PLAIN = VideoBackend, Qwen2VLVideoBackend, Qwen3VLVideoBackend
"""Others add frames afterwards, or read them in their own way."""
_SIDES = cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH


class _Capture:
    """What that loop uses of OpenCV's."""

    def __init__(
        self, capture: cv2.VideoCapture, resize: Resize | None, on_frame: Callable[[], None]
    ) -> None:
        self._capture, self._resize, self._on_frame = capture, resize, on_frame

    def get(self, side: int) -> float:
        return self._resize.size[_SIDES.index(side)] if self._resize else self._capture.get(side)

    def grab(self) -> bool:
        if has_frame := self._capture.grab():
            self._on_frame()
        return has_frame

    def retrieve(self) -> tuple[bool, np.ndarray]:
        has_frame, frame = self._capture.retrieve()
        return has_frame, self._resize(frame) if has_frame and self._resize else frame


def is_plain(loader: object, settings: Mapping[str, Any]) -> bool:
    return type(loader) in _PLAIN and settings.get("backend", "opencv") == "opencv"


def watched(
    plain: Any,
    shrinker: Shrinker | None,
    check_bytes: Callable[[int], None],
    on_frame: Callable[[], None],
) -> Any:
    """A loader for one video. `check_bytes` may refuse the memory before it is spent."""
    sources = []

    class Loader(type(plain)):  # type: ignore[misc]
        @classmethod
        def compute_frames_index_to_sample(cls, source: Any, *args: Any, **kwargs: Any) -> Any:
            sources.append(source)
            if source.total_frames_num == 1:  # of which Qwen2's sampler would take none
                return [0]
            return super().compute_frames_index_to_sample(source, *args, **kwargs)

        @classmethod
        def read_frames(cls, capture: Any, wanted: list[int], *args: Any, **kwargs: Any) -> Any:
            full, read = [int(capture.get(side)) for side in _SIDES], super().read_frames

            def plan_for(indices: list[int]) -> Plan:
                shape = len(indices), *full, 3
                metadata = cls.create_hf_metadata(sources[-1], indices, "opencv")
                return shrinker.plan(shape, metadata) if shrinker else Plan(None, prod(shape))

            def follow(plan: Plan) -> Any:
                check_bytes(plan.nbytes)
                if shrinker:
                    shrinker.has_resized = plan.resize is not None
                return read(_Capture(capture, plan.resize, on_frame), wanted, *args, **kwargs)

            frames, found = follow(first := plan_for(sorted({*wanted})))
            # A header may count frames that are not there, and fewer frames may be larger.
            is_short = first.resize and 0 < len(found) < len({*wanted})
            if is_short and (second := plan_for(found)).resize != first.resize:
                capture.set(cv2.CAP_PROP_POS_FRAMES, 0)
                return follow(second)
            return frames, found

    return Loader()
