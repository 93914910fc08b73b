"""The form in which a processor's output travels and is cached: one byte for each pixel value.

Normalizing maps each channel's 256 levels to 256 floats, so a plane is bytes and a palette. No
family's formula is assumed: a tensor that this does not restore bit for bit travels as it is.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from vllm.multimodal.inputs import MultiModalFieldElem, MultiModalKwargsItem
from vllm.utils.torch_utils import async_tensor_h2d

_LEVELS, _SLOTS = 1 << 8, 1 << 16
_MIN_PLANE = 64 * 64
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class _Indexed:
    codes: torch.Tensor
    palettes: torch.Tensor
    shape: torch.Size


def shrink(item: MultiModalKwargsItem) -> MultiModalKwargsItem:
    return MultiModalKwargsItem({k: replace(v, data=_indexed(v.data)) for k, v in item.items()})


def restore(item: MultiModalKwargsItem, device: torch.device | None = None) -> MultiModalKwargsItem:
    """With a GPU, the bytes cross the bus and are expanded there, on the current stream."""

    def restored(element: MultiModalFieldElem) -> Any:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            stays = device is None or element.field.keep_on_cpu
            return tensor if stays else async_tensor_h2d(tensor, device=device)

        if isinstance(data := element.data, _Indexed):
            return moved(data.palettes).gather(1, moved(data.codes).long()).view(data.shape)
        return moved(data) if isinstance(data, torch.Tensor) else data

    return MultiModalKwargsItem({k: replace(v, data=restored(v)) for k, v in item.items()})


def _indexed(data: Any) -> Any:
    if not (isinstance(data, torch.Tensor) and data.ndim >= 3 and data.itemsize in _BITS):
        return data
    if data.shape[-2:].numel() < _MIN_PLANE or not data.numel():
        return data
    planes = data.reshape(-1, data.shape[-2:].numel())
    bits = planes.view(_BITS[data.itemsize]).numpy()
    # 16 bits tell the levels apart, so a table stands in for a sort.
    slots = (planes if data.itemsize == 2 else planes.half()).view(torch.uint16).numpy()
    codes, palettes = np.empty(bits.shape, np.uint8), np.zeros((len(bits), _LEVELS), bits.dtype)
    for plane, slot, code, palette in zip(bits, slots, codes, palettes, strict=True):
        places = np.full(_SLOTS, -1, np.int32)
        places[slot] = np.arange(len(slot), dtype=np.int32)
        if len(used := np.flatnonzero(places >= 0)) > _LEVELS:
            return data
        palette[: len(used)] = plane[places[used]]
        numbers = np.zeros(_SLOTS, np.uint8)
        numbers[used] = np.arange(len(used))
        code[:] = numbers.take(slot)
        if not np.array_equal(palette.take(code), plane):
            return data
    typed = torch.from_numpy(palettes).view(data.dtype)
    return _Indexed(torch.from_numpy(codes), typed, data.shape)
