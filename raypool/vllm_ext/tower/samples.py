"""Small generated inputs, to warm a tower up and to check its graphs."""

from raypool.media.samples import noise
from raypool.vllm_ext.processor.layouts import ImageProcessor
from raypool.vllm_ext.tower.model import Item

# Families that tile are cheapest on a strip, and those that keep the size on a small image.
_SIZES = ((448, 112), (112, 448), (224, 160))


def cheapest_samples(processor: ImageProcessor) -> list[Item]:
    """Two different images, the cheaper one first."""
    processed = [processor(noise(size)) for size in _SIZES]
    return [item for item, _ in sorted(processed, key=lambda pair: pair[1].cost)[:2]]
