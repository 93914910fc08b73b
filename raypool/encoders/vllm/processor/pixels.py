"""A processor's output, to and from the small form in which it travels and is cached."""

from dataclasses import replace
from typing import Any

import torch
from vllm.multimodal.inputs import MultiModalFieldElem, MultiModalKwargsItem
from vllm.utils.torch_utils import async_tensor_h2d

from raypool.device.pixels import expanded, indexed


def shrink(item: MultiModalKwargsItem) -> MultiModalKwargsItem:
    return MultiModalKwargsItem({k: replace(v, data=indexed(v.data)) for k, v in item.items()})


def restore(item: MultiModalKwargsItem, device: torch.device | None = None) -> MultiModalKwargsItem:
    """With a GPU, the bytes cross the bus and are expanded there, on the current stream."""

    def restored(element: MultiModalFieldElem) -> Any:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            stays = device is None or element.field.keep_on_cpu
            return tensor if stays else async_tensor_h2d(tensor, device=device)

        return expanded(element.data, move)

    return MultiModalKwargsItem({k: replace(v, data=restored(v)) for k, v in item.items()})
