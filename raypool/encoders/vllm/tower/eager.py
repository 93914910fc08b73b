"""Runs a loaded model's tower eagerly, with the calls that a stock engine makes."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.utils.torch_utils import PIN_MEMORY

from raypool.encoders.vllm.processor.frames import KEPT_ROWS, as_image
from raypool.encoders.vllm.tower.widths import with_audio_padding

Item: TypeAlias = MultiModalKwargsItem
"""One item or tile, as the processor made it."""
Inputs: TypeAlias = dict[str, Any]
"""Several items, batched on the tower's device."""


def batches(items: Iterable[Item], config: ModelConfig, device: torch.device) -> Iterator[Inputs]:
    """Group items into batches, in order. Usually all of the items can share one batch."""
    # vLLM batches only items with the same tensors, so their modality need not be known.
    tagged = [("any", as_image(item, config)) for item in items]
    for *_, inputs in group_and_batch_mm_kwargs(tagged, device=device, pin_memory=PIN_MEMORY):
        yield inputs


@torch.inference_mode()
def forward(model: Any, inputs: Inputs, config: ModelConfig) -> list[torch.Tensor]:
    inputs = {**inputs}
    kept, rows = inputs.pop(KEPT_ROWS, None), model.embed_multimodal(**inputs)
    if kept is None:
        return [with_audio_padding(each, config) for each in rows]
    return [each.narrow(0, *own) for each, own in zip(rows, kept.tolist(), strict=True)]
