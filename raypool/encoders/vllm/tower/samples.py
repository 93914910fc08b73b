"""Small generated inputs, to warm a tower up and to check its graphs."""

from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.samples import decoded_samples
from raypool.encoders.vllm.tower.model import Item
from raypool.media.samples import noise

# Families that tile are cheapest on a strip, and those that keep the size on a small image.
_SIZES = ((448, 112), (112, 448), (224, 160))


def cheapest_samples(processor: MediaProcessor) -> list[Item]:
    """Two different images, or else clips, the cheaper one first."""
    modality = processor.modalities[0]
    samples = [*map(noise, _SIZES)] if modality == "image" else decoded_samples(modality)
    processed = [processor(sample, None, modality) for sample in samples]
    return [item for item, _ in sorted(processed, key=lambda pair: pair[1].cost)[:2]]
