"""From an image's file to the tower's input and its layout, in bounded memory."""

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
"""Given a PIL image, a processor makes four whole copies. Past this size it gets a tensor."""
_NARROW_RATIO = 20
_PROBE_SIZE = 211, 157


def process_image(processor: MediaProcessor, media: Media) -> tuple[MultiModalKwargsItem, Layout]:
    image = media.image()
    is_narrow = max(image.size) > _NARROW_RATIO * min(image.size)
    is_large = prod(image.size) > _LARGE_PIXELS and image.mode == "RGB"
    # A tensor that is a few pixels wide would be taken for one with its channels last.
    is_tensor = is_large and image.width > 4 and takes_tensors(processor, media.processor_kwargs)
    given = _as_tensor(image) if is_tensor else image
    del image
    with _LimitedResize(media.max_pixels) if is_narrow and media.max_pixels else nullcontext():
        return processor(given, media.processor_kwargs)


def takes_tensors(processor: MediaProcessor, settings: Mapping[str, Any]) -> bool:
    """Whether the processor makes of a tensor just what it makes of the same image."""
    probe = noise(_PROBE_SIZE)
    try:
        item, layout = processor(_as_tensor(probe), settings)
        expected, expected_layout = processor(probe, settings)
    except Exception:  # an error that is real comes again, with the real image
        return False
    return item == expected and layout.cost == expected_layout.cost


def _as_tensor(image: Image.Image) -> torch.Tensor:
    planes = np.empty((3, image.height, image.width), np.uint8)
    for top, strip in strips(image):
        planes[:, top : top + strip.height] = np.asarray(strip).transpose(2, 0, 1)
    return torch.from_numpy(planes)


class _LimitedResize(TorchFunctionMode):
    """Some processors scale an image by its shorter side, which makes a narrow one enormous."""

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
