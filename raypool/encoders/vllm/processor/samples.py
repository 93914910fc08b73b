"""Generated inputs of each modality, decoded, from which to learn what a processor makes."""

from typing import Any

import numpy as np

from raypool.media.samples import noise
from raypool.types import Modality


def decoded_samples(modality: Modality) -> list[Any]:
    """Three, of different sizes and lengths."""
    if modality == "image":
        return [noise(size) for size in ((224, 224), (1120, 336), (448, 1344))]
    if modality == "video":
        return [_video(*each) for each in (((224, 224), 4), ((448, 128), 6), ((128, 320), 8))]
    chance = np.random.default_rng(0)
    return [(chance.random(seconds * 16_000, np.float32) - 0.5, 16_000) for seconds in (1, 3, 35)]


def _video(size: tuple[int, int], count: int) -> tuple[Any, dict[str, Any]]:
    times = {"total_num_frames": count, "fps": 2.0, "duration": count / 2}
    sampled = {"frames_indices": [*range(count)], "do_sample_frames": False}
    return np.stack([np.asarray(noise(size))] * count), times | sampled
