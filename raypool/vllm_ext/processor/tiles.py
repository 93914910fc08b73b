"""Cuts an image into its tiles, in the families whose towers encode each tile on its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalKwargsItem

from raypool.core.keys import digest


@dataclass(frozen=True)
class _Family:
    tensors: tuple[str, ...]
    """Those with one entry for each tile. The rows follow in the same order."""
    count: str


_IDEFICS = _Family(("pixel_values", "pixel_attention_mask"), "num_patches")
_FAMILIES = {
    "Idefics3ForConditionalGeneration": _IDEFICS,
    "SmolVLMForConditionalGeneration": _IDEFICS,
    "InternVLForConditionalGeneration": _Family(("pixel_values",), "image_num_patches"),
}


def split(
    item: MultiModalKwargsItem, cost: int, model: ModelConfig
) -> list[tuple[str, MultiModalKwargsItem]]:
    """Each tile's hash, and the tile as an image. Nothing if the image stays whole."""
    family = _FAMILIES.get(model.architecture)
    if family is None or (count := int(item[family.count].data)) < 2 or cost % count:
        return []
    tiles = []
    for index in range(count):
        own = {name: item[name].data[index : index + 1].clone() for name in family.tensors}
        shapes = repr([cost // count, *((t.dtype, t.shape) for t in own.values())])
        pixels = (tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in own.values())
        tiles.append((digest(shapes.encode(), *pixels), _with(item, own, family, 1)))
    return tiles


def join(tiles: Sequence[MultiModalKwargsItem], model: ModelConfig) -> MultiModalKwargsItem:
    if len(tiles) == 1:
        return tiles[0]
    family = _FAMILIES[model.architecture]
    whole = {name: torch.cat([tile[name].data for tile in tiles]) for name in family.tensors}
    return _with(tiles[0], whole, family, len(tiles))


def _with(
    item: MultiModalKwargsItem, tensors: dict[str, torch.Tensor], family: _Family, count: int
) -> MultiModalKwargsItem:
    tensors = tensors | {family.count: torch.full_like(item[family.count].data, count)}
    return MultiModalKwargsItem(
        {name: replace(old, data=tensors.get(name, old.data)) for name, old in item.items()}
    )
