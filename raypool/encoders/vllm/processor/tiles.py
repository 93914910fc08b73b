"""Cuts an image into its tiles, in the families whose towers encode each tile on its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFieldElem, MultiModalKwargsItem

from raypool.protocol.keys import digest


@dataclass(frozen=True)
class _Family:
    tensors: tuple[str, ...]
    """The names of the tensors with one entry per tile. The embeddings come in the same order."""
    count: str
    """The name of the tensor that holds the number of tiles."""


_IDEFICS = _Family(("pixel_values", "pixel_attention_mask"), "num_patches")
# By the architecture that the checkpoint's config names.
_FAMILIES = {
    "Idefics3ForConditionalGeneration": _IDEFICS,
    "SmolVLMForConditionalGeneration": _IDEFICS,
    "InternVLForConditionalGeneration": _Family(("pixel_values",), "image_num_patches"),
}


class Tile(NamedTuple):
    """A part of an item that the tower encodes on its own, with the hash of its pixels."""

    pixels_hash: str
    item: MultiModalKwargsItem
    cost: int


def split(item: MultiModalKwargsItem, cost: int, model: ModelConfig) -> list[Tile]:
    """Cut an image into tiles, each an item of its own. Returns `[]` if the image stays whole."""
    family = _FAMILIES.get(model.architecture)
    if family is None or family.count not in item:
        return []
    if (count := int(item[family.count].data)) < 2 or cost % count:
        return []
    tiles = []
    for index in range(count):
        own = {name: item[name].data[index : index + 1].clone() for name in family.tensors}
        pixels_hash = _hash_of([*own.values()], cost // count)
        tiles.append(Tile(pixels_hash, _with(item, own, family, 1), cost // count))
    return tiles


def tile_of(elements: dict[str, MultiModalFieldElem], cost: int) -> Tile:
    """Make a tile whose hash covers all of `elements`, as its embeddings depend on them all."""
    pixels_hash = _hash_of([element.data for element in elements.values()], cost)
    return Tile(pixels_hash, MultiModalKwargsItem(elements), cost)


def _hash_of(tensors: Sequence[torch.Tensor], cost: int) -> str:
    shapes = repr([cost, *((tensor.dtype, tensor.shape) for tensor in tensors)])
    pixels = (tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return digest(shapes.encode(), *pixels)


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
