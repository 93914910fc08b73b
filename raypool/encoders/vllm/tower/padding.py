"""Gemma 4 pads every image to one number of patches, and its graphs return rows for the padding.

Its eager tower leaves those rows out, and the prompt has no place for them. They follow the image's
own rows, so they can be cut off.
"""

import torch

from raypool.encoders.vllm.tower.model import Inputs

_NO_POSITION = -1


def pads_images(model: torch.nn.Module) -> bool:
    """By name, as importing a family takes a second."""
    return any(kind.__name__ == "Gemma4ForConditionalGeneration" for kind in type(model).__mro__)


def without_padding(rows: list[torch.Tensor], inputs: Inputs) -> list[torch.Tensor]:
    """Each image keeps the share of its rows that it has of real patches."""
    kept = []
    for padded, positions in zip(rows, inputs["pixel_position_ids"], strict=True):
        real_patches = int((positions != _NO_POSITION).any(-1).sum())
        kept.append(padded[: len(padded) * real_patches // len(positions)])
    return kept
