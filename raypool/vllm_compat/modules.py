"""Finding, counting and dropping a model's weights."""

import gc
from collections.abc import Iterable

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import StageMissingLayer

from raypool.vllm_compat import private


def tower_modules(model: torch.nn.Module) -> list[str]:
    # Phi-3-vision counts its token embeddings as part of the tower, and still uses them.
    parts = {name: model.get_submodule(name) for name in private.tower_names(model)}
    return [name for name, part in parts.items() if not isinstance(part, VocabParallelEmbedding)]


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters() if not weight.is_meta)


def unload(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Free these submodules. Their attributes stay readable, but calling a freed module raises."""
    for name in names:
        module = model.get_submodule(name)
        if not isinstance(module, StageMissingLayer):
            model.set_submodule(name, StageMissingLayer(name, module.to("meta")))
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
