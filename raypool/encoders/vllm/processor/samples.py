"""Generated inputs, to learn what a processor makes, to warm a tower up and to check its graphs."""

from math import sqrt
from typing import Any

import numpy as np
from vllm.multimodal.inputs import MultiModalKwargsItem

from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.media.samples import noise
from raypool.protocol.media import Modality

# A strip is cheapest for families that tile, and a small image for families that keep the size.
_SIZES = ((448, 112), (112, 448), (224, 160))
_TRIES, _MOST_SCALE = 8, 8


def decoded_samples(modality: Modality) -> list[Any]:
    """Return three generated items of this modality, of different sizes and lengths."""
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


def cheapest_samples(
    processor: MediaProcessor, modality: Modality | None = None
) -> list[MultiModalKwargsItem]:
    """Return two cheap, different items, the cheaper first: by default of the first modality."""
    modality = modality or processor.modalities[0]
    samples = [*map(noise, _SIZES)] if modality == "image" else decoded_samples(modality)
    processed = [processor(sample, None, modality) for sample in samples]
    return [item for item, _ in sorted(processed, key=lambda pair: pair[1].cost)[:2]]


def image_of_cost(processor: MediaProcessor, cost: int) -> MultiModalKwargsItem:
    """Return an image with this many embedding tokens or a few more, if the model makes any."""
    scale = 1.0
    for _ in range(_TRIES):
        item, layout = processor(noise((round(640 * scale), round(360 * scale))))
        if layout.cost >= cost or scale >= _MOST_SCALE:
            break
        scale = min(_MOST_SCALE, scale * max(1.01, sqrt(cost / layout.cost)))
    return item
