"""Converts the processor's tensors for the cache, for vLLM's wire format and for trainers."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pybase64
import torch
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFieldElem, MultiModalKwargsItem, MultiModalKwargsItems
from vllm.utils.jsontree import json_iter_leaves, json_map_leaves
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from raypool.device.pixels import expanded, indexed
from raypool.encoders.vllm.processor.frames import join_video
from raypool.encoders.vllm.processor.tiles import join
from raypool.errors import BadRequestError, describe
from raypool.protocol.media import Modality
from raypool.vllm_compat import private

# `to_wire` and `from_wire` make a codec per call. vLLM's own two functions for this share one
# codec, which only one thread may use at a time.


def to_wire(item: MultiModalKwargsItem) -> str:
    (packed,) = MsgpackEncoder(size_threshold=2**62).encode(item)
    return pybase64.b64encode_as_string(packed)


def from_wire(data: str) -> MultiModalKwargsItem:
    try:
        return MsgpackDecoder(MultiModalKwargsItem).decode(pybase64.b64decode(data, validate=True))
    except Exception as error:  # the decoder trusts its input, so it may raise anything
        raise BadRequestError(f"not tensors in vLLM's format: {describe(error):.200}") from None


def size_of(item: MultiModalKwargsItem) -> int:
    """Return the size of the item's tensors in bytes."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in json_iter_leaves(item.get_data()))


def joined(items: Mapping[Any, list[MultiModalKwargsItem]], model: ModelConfig) -> dict[str, Any]:
    """Batch items, given by modality, into the tensors that transformers' processor would give."""
    tensors = MultiModalKwargsItems(items).get_data()
    for name in tensors.keys() & {"pixel_values", "pixel_values_videos"}:
        if model.multimodal_config.mm_device_do_normalize:
            tensors[name] = json_map_leaves(lambda each: _normalized(each, model), tensors[name])
    return tensors


def _normalized(pixels: torch.Tensor, model: ModelConfig) -> torch.Tensor:
    """Normalize pixels. For some families, vLLM moves this step from the processor to the tower."""
    mean, std, scale = private.norm_params(model)
    is_planar = pixels.ndim >= 3 and pixels.shape[-3] == len(mean)
    leading = pixels.shape[:-3] if is_planar else pixels.shape[:-1]  # else a row is one patch
    channels = pixels.reshape(*leading, len(mean), -1) * scale
    return ((channels - torch.tensor(mean)[:, None]) / torch.tensor(std)[:, None]).view_as(pixels)


def shrink(item: MultiModalKwargsItem) -> MultiModalKwargsItem:
    return MultiModalKwargsItem({k: replace(v, data=indexed(v.data)) for k, v in item.items()})


def restore(item: MultiModalKwargsItem, device: torch.device | None = None) -> MultiModalKwargsItem:
    """Undo `shrink`. With a `device`, pixels move there and expand on the current stream."""

    def restored(element: MultiModalFieldElem) -> Any:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            stays = device is None or element.field.keep_on_cpu
            return tensor if stays else async_tensor_h2d(tensor, device=device)

        return expanded(element.data, move)

    return MultiModalKwargsItem({k: replace(v, data=restored(v)) for k, v in item.items()})


def unpack_whole(
    pickles: Sequence[Any], metadata: MultiModalKwargsItem, modality: Modality, model: ModelConfig
) -> MultiModalKwargsItem:
    """Rebuild the processor's output for an item, from the pixels that a preprocessor packed."""
    pieces = [restore(pickle.loads(each)) for each in pickles]
    if modality == "video" and len(pieces) > 1:
        return join_video(pieces, metadata)
    return join(pieces, model)
