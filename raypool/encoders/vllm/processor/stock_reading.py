"""Tells whether vLLM's own decoders read a clip as raypool does, which they do for clean files."""

import os
from contextlib import suppress
from io import BytesIO
from math import isclose

import numpy as np
from vllm.multimodal.media.audio import load_audio
from vllm.multimodal.video_decoders.opencv import OpenCVVideoBackendMixin

from raypool.media.containers import CONFINED
from raypool.media.decode import Media
from raypool.media.sound import Samples, plays_first_track
from raypool.media.video import VideoFile

_SAME_LENGTH_S, _SAME_LOUDNESS = 0.1, 0.1
"""Two decoders of a lossy format differ a little. A misreading differs by a factor."""


def stock_reads_video(file: bytes, video: VideoFile, miscounted: int = 0) -> bool:
    """Whether OpenCV finds the same timing as raypool, and the same pictures.

    The pictures are judged only by the frames that `video` has decoded so far.
    """
    # OpenCV has its own FFmpeg, which reads this variable whenever it opens a file.
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "|".join(map(";".join, CONFINED.items()))
    if not video.is_plain:
        return False
    try:
        guessed = OpenCVVideoBackendMixin.get_video_metadata(file)
    except ValueError:
        return False
    is_as_long = abs(guessed.total_frames_num - video.timeline.length) <= miscounted
    return is_as_long and guessed.original_fps == video.timeline.rate


def stock_reads_sound(media: Media, samples: Samples, rate: int) -> bool:
    """Whether vLLM finds the length and the loudness of these samples, with or without FFmpeg."""
    if not plays_first_track(media.data):
        return False
    seconds = len(samples) / rate

    def agrees(*backends: str) -> bool:
        """Whether the first of these backends that can read the file agrees with `samples`."""
        for backend in backends:
            with suppress(ValueError, RuntimeError, ImportError):
                theirs, their_rate = load_audio(BytesIO(media.data), sr=None, backend=backend)
                is_as_long = isclose(seconds, len(theirs) / their_rate, abs_tol=_SAME_LENGTH_S)
                loudnesses = _loudness(samples), _loudness(theirs)
                return is_as_long and isclose(*loudnesses, rel_tol=_SAME_LOUDNESS)
        return False

    if (chosen := media.sampling.get("audio_backend") or "auto") != "auto":
        return agrees(chosen)
    return agrees("auto") and agrees("soundfile", "pyav")


def _loudness(samples: Samples) -> float:
    return float(np.abs(samples).mean())
