"""Packs pixels into one byte per value, the form in which they travel and are cached.

Normalizing maps each channel's 256 levels to 256 floats, so a colour plane can be stored as bytes
and a palette. No model family's formula is assumed: a tensor that would not be restored bit for bit
travels as it is.

Qwen's processors repeat an image as two equal frames, and only one of the frames travels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import Any

import numpy as np
import torch

_LEVELS, _PATTERNS = 1 << 8, 1 << 16
_MIN_PLANE = 64 * 64
_CHANNELS, _FRAMES = 3, 2
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class _Indexed:
    codes: torch.Tensor
    palettes: torch.Tensor
    shape: torch.Size


@dataclass(frozen=True)
class _OneFrame:
    patches: torch.Tensor
    """`[patches, channels, 1, values]`."""


def expanded(data: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Undo `indexed`. `move` copies to the device first, so only packed data crosses the bus."""
    if isinstance(data, _Indexed):
        return move(data.palettes).gather(1, move(data.codes).long()).view(data.shape)
    if isinstance(data, _OneFrame):
        return move(data.patches).repeat(1, 1, _FRAMES, 1).flatten(1)
    return move(data) if isinstance(data, torch.Tensor) else data


def indexed(data: Any) -> Any:
    """Return a tensor of pixels in its packed form. Anything else is returned as it is."""
    if isinstance(data, torch.Tensor) and data.ndim == 2:
        return _without_repeats(data)
    if not (isinstance(data, torch.Tensor) and data.ndim >= 3 and data.itemsize in _BITS):
        return data
    if data.shape[-2:].numel() < _MIN_PLANE or not data.numel():
        return data
    planes = data.reshape(-1, data.shape[-2:].numel())
    bits = planes.view(_BITS[data.itemsize]).numpy()
    # 16 bits are enough to tell the levels apart, so a lookup table finds them without a sort.
    patterns = (planes if data.itemsize == 2 else planes.half()).view(torch.uint16).numpy()
    codes, palettes = np.empty(bits.shape, np.uint8), np.zeros((len(bits), _LEVELS), bits.dtype)
    for plane, pattern, code, palette in zip(bits, patterns, codes, palettes, strict=True):
        places = np.full(_PATTERNS, -1, np.int32)
        places[pattern] = np.arange(len(pattern), dtype=np.int32)
        if len(used := np.flatnonzero(places >= 0)) > _LEVELS:
            return data
        palette[: len(used)] = plane[places[used]]
        numbers = np.zeros(_PATTERNS, np.uint8)
        numbers[used] = np.arange(len(used))
        code[:] = numbers.take(pattern)
        if not np.array_equal(palette.take(code), plane):
            return data
    typed = torch.from_numpy(palettes).view(data.dtype)
    return _Indexed(torch.from_numpy(codes), typed, data.shape)


def _without_repeats(patches: torch.Tensor) -> torch.Tensor | _OneFrame:
    if patches.numel() < _MIN_PLANE or patches.shape[1] % (_CHANNELS * _FRAMES):
        return patches
    frames = patches.contiguous().view(len(patches), _CHANNELS, _FRAMES, -1)
    bits = frames.view(torch.uint8).numpy()
    bits = bits.view(f"u{gcd(8, bits.shape[-1])}")  # numpy compares wide integers the fastest
    if not np.array_equal(bits[:, :, 0], bits[:, :, 1]):
        return patches
    return _OneFrame(frames[:, :, :1].contiguous())
