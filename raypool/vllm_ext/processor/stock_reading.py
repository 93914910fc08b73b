"""Tells whether vLLM's own decoders read a clip as raypool does, which they do for clean files."""

import os
from io import BytesIO
from math import isclose

import numpy as np
from vllm.multimodal.media.audio import load_audio
from vllm.multimodal.video_decoders.opencv import OpenCVVideoBackendMixin

from raypool.media.containers import CONFINED
from raypool.media.sound import Samples
from raypool.media.video import VideoFile
from raypool.vllm_ext.processor.video_loader import source_metadata

_SAME_LENGTH_S, _SAME_LOUDNESS = 0.1, 0.1
"""Two decoders of a lossy format differ a little. A misreading differs by a factor."""


def stock_reads_video(file: bytes, video: VideoFile) -> bool:
    """Whether OpenCV finds the same times, and the same pictures as far as ours are decoded."""
    # OpenCV has an FFmpeg of its own, which reads this whenever it opens a file.
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "|".join(map(";".join, CONFINED.items()))
    if not video.is_plain:
        return False
    try:
        guessed = OpenCVVideoBackendMixin.get_video_metadata(file)
    except ValueError:
        return False
    return guessed == source_metadata(video.timeline)


def stock_reads_sound(file: bytes, samples: Samples, rate: int) -> bool:
    """Whether vLLM finds the same length and the same loudness as these samples have."""
    seconds = len(samples) / rate
    try:
        theirs, their_rate = load_audio(BytesIO(file), sr=None, max_duration_s=seconds + 1)
    except (ValueError, RuntimeError):
        return False
    is_as_long = isclose(seconds, len(theirs) / their_rate, abs_tol=_SAME_LENGTH_S)
    return is_as_long and isclose(_loudness(samples), _loudness(theirs), rel_tol=_SAME_LOUDNESS)


def _loudness(samples: Samples) -> float:
    return float(np.abs(samples).mean())
