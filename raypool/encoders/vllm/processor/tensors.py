"""The processor's tensors outside the pool: on vLLM's wire, and in a trainer's hands."""

from collections.abc import Mapping
from typing import Any

import pybase64
import torch
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems
from vllm.utils.jsontree import json_iter_leaves, json_map_leaves
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from raypool.errors import BadRequestError, describe
from raypool.vllm_compat import private

# vLLM's own two functions share one codec, which only one thread may use at a time.


def to_wire(item: MultiModalKwargsItem) -> str:
    (packed,) = MsgpackEncoder(size_threshold=2**62).encode(item)
    return pybase64.b64encode_as_string(packed)


def from_wire(data: str) -> MultiModalKwargsItem:
    try:
        return MsgpackDecoder(MultiModalKwargsItem).decode(pybase64.b64decode(data, validate=True))
    except Exception as error:  # the decoder trusts its input, so anything may come of it
        raise BadRequestError(f"not tensors in vLLM's format: {describe(error):.200}") from None


def size_of(item: MultiModalKwargsItem) -> int:
    """In bytes."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in json_iter_leaves(item.get_data()))


def joined(items: Mapping[Any, list[MultiModalKwargsItem]], model: ModelConfig) -> dict[str, Any]:
    """What the model's processor in transformers gives for these items, by modality, together."""
    tensors = MultiModalKwargsItems(items).get_data()
    for name in tensors.keys() & {"pixel_values", "pixel_values_videos"}:
        if model.multimodal_config.mm_device_do_normalize:
            tensors[name] = json_map_leaves(lambda each: _normalized(each, model), tensors[name])
    return tensors


def _normalized(pixels: torch.Tensor, model: ModelConfig) -> torch.Tensor:
    """For some families, vLLM leaves this last step of the processor to its own tower."""
    mean, std, scale = private.norm_params(model)
    is_planar = pixels.ndim >= 3 and pixels.shape[-3] == len(mean)
    leading = pixels.shape[:-3] if is_planar else pixels.shape[:-1]  # else a row is one patch
    channels = pixels.reshape(*leading, len(mean), -1) * scale
    return ((channels - torch.tensor(mean)[:, None]) / torch.tensor(std)[:, None]).view_as(pixels)
