"""Plugs raypool's decoder into vLLM's video loaders, which keep their own frame sampling."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from vllm.multimodal.media import MediaWithBytes, VideoMediaIO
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


def load_from(
    video_io: VideoMediaIO, file: bytes, source: VideoSource, read: Callable[[ChosenFrames], Any]
) -> MediaWithBytes:
    """Have `video_io`'s loader sample the file's `source`, and `read` decode the sample."""
    lent = [source]
    video_io.video_loader = with_source(video_io.video_loader, lambda: lent[0], read)
    try:
        return video_io.load_bytes(file)
    finally:
        lent.clear()  # the loader's class would keep the file until Python next collects garbage


def with_source(
    loader: VideoBackend, get_source: Callable[[], VideoSource], read: Callable[[ChosenFrames], Any]
) -> Any:
    """Return a loader like `loader` that samples a source, and has `read` decode the sample.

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
            source = get_source()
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
