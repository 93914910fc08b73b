"""Plugs raypool's decoder into vLLM's video loaders, which keep their own frame sampling."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from vllm.multimodal.video import VideoBackend
from vllm.multimodal.video_decoders import (
    VideoSourceMetadata,
    VideoTargetMetadata,
    resolve_video_backend_kwargs,
)

from raypool.media.timeline import Frame, VideoSource


class ChosenFrames(NamedTuple):
    """The frames that were chosen from a video, before they are decoded."""

    shape: tuple[int, ...]
    """`[frames, height, width, channels]`."""
    metadata: dict[str, Any]
    frames: Iterator[Frame]


def with_source(
    loader: VideoBackend, source: VideoSource, read: Callable[[ChosenFrames], Any]
) -> Any:
    """Return a loader like `loader` that samples `source`, and has `read` decode the sample.

    vLLM's loaders set their defaults and then call `VideoBackend.load_bytes`, which decodes with
    OpenCV. The class below takes that method's place among their bases.
    """

    class Decoding(VideoBackend):
        @classmethod
        def load_bytes(
            cls,
            data: bytes,
            num_frames: int = -1,
            fps: int = -1,
            max_duration: int = 300,
            frame_recovery: bool = False,
            *,
            backend: Any = "opencv",
            **kwargs: Any,
        ) -> Any:
            timeline = source.timeline
            whole = VideoSourceMetadata(timeline.length, timeline.rate, timeline.seconds)
            target = VideoTargetMetadata(num_frames, fps, max_duration)
            sampling, _ = resolve_video_backend_kwargs(backend, kwargs)
            if whole.total_frames_num == 1:  # Qwen2's sampler would choose no frame
                ticks = [0]
            else:
                ticks = sorted({*cls.compute_frames_index_to_sample(whole, target, **sampling)})
            metadata = cls.create_hf_metadata(whole, ticks, backend)
            shape = len(ticks), *source.size, 3
            return read(ChosenFrames(shape, metadata, _frames_at(source, ticks))), metadata

    if type(loader) is VideoBackend:
        return Decoding()
    return type(type(loader).__name__, (type(loader), Decoding), {})()


def _frames_at(source: VideoSource, ticks: Sequence[int]) -> Iterator[Frame]:
    """Yield the frame shown at each tick. A frame that lasts several ticks is decoded once."""
    numbers, repeats = np.unique(source.timeline.frames_at(ticks), return_counts=True)
    for frame, times in zip(source.frames(numbers.tolist()), repeats, strict=True):
        yield from [frame] * times
