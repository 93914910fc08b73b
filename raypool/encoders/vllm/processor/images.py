"""Turns an image file into the tower's input and its layout, in bounded memory."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from vllm.multimodal.inputs import MultiModalKwargsItem

from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.errors import BadRequestError
from raypool.media.decode import Media
from raypool.media.samples import noise
from raypool.media.strips import strips
from raypool.protocol.media import Layout

_LARGE_PIXELS = 1 << 25
"""Larger images go to the processor as tensors, as it makes four whole copies of a PIL image."""
_NARROW_RATIO = 20
_PROBE_SIZE = 211, 157


def process_image(processor: MediaProcessor, media: Media) -> tuple[MultiModalKwargsItem, Layout]:
    image = media.image()
    is_narrow = max(image.size) > _NARROW_RATIO * min(image.size)
    is_large = prod(image.size) > _LARGE_PIXELS and image.mode == "RGB" and media.among == 1
    # The processor would mistake a tensor that is a few pixels wide for a channels-last tensor.
    is_tensor = is_large and image.width > 4 and takes_tensors(processor, media.processor_kwargs)
    given = _as_tensor(image) if is_tensor else image
    del image
    with _LimitedResize(media.max_pixels) if is_narrow and media.max_pixels else nullcontext():
        return processor(given, media.processor_kwargs, among=media.among)


def takes_tensors(processor: MediaProcessor, settings: Mapping[str, Any]) -> bool:
    """Whether the processor gives the same result for an image as a tensor and as a PIL image."""
    probe = noise(_PROBE_SIZE)
    try:
        item, layout = processor(_as_tensor(probe), settings)
        expected, expected_layout = processor(probe, settings)
    except Exception:  # the real image will raise any real error again
        return False
    return item == expected and layout.cost == expected_layout.cost


def _as_tensor(image: Image.Image) -> torch.Tensor:
    planes = np.empty((3, image.height, image.width), np.uint8)
    for top, strip in strips(image):
        planes[:, top : top + strip.height] = np.asarray(strip).transpose(2, 0, 1)
    return torch.from_numpy(planes)


class _LimitedResize(TorchFunctionMode):
    """Refuses a resize to more than `max_pixels`.

    Some processors scale an image by its shorter side, which makes a narrow image enormous.
    """

    def __init__(self, max_pixels: int) -> None:
        super().__init__()
        self._max_pixels = max_pixels

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        size = kwargs.get("size") if func is torch.nn.functional.interpolate else None
        if isinstance(size, Sequence) and prod(size) > self._max_pixels:
            raise BadRequestError(
                f"it is so narrow that the model's processor would enlarge it to {size[1]:,} x "
                f"{size[0]:,} pixels, more than media.max_image_pixels ({self._max_pixels:,})"
            )
        return func(*args, **kwargs)
