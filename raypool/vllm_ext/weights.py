"""Counting and dropping a model's weights."""

import gc
from collections.abc import Iterable

import torch
from vllm.model_executor.models.utils import StageMissingLayer


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters() if not weight.is_meta)


def unload(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Free these submodules. Their attributes stay readable, and calling one raises."""
    for name in names:
        module = model.get_submodule(name)
        if not isinstance(module, StageMissingLayer):
            model.set_submodule(name, StageMissingLayer(name, module.to("meta")))
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
