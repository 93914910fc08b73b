"""Keeps the weights that an update does not send, where vLLM would replace them with zeros.

Under LoRA, offloading or online quantization, vLLM reloads layer by layer. Each layer that got any
tensor is rebuilt from zeros, so sending `q_proj` alone would erase the `k_proj` that is fused to
it.
"""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, materialize_layer
from vllm.model_executor.model_loader.reload.types import LayerReloadingInfo

from raypool.errors import RaypoolError

_PLAIN_METHODS = (type(None), UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
"""The quantization methods that leave a layer's tensors as the checkpoint has them."""
_SUFFIXES = ("weight", "weight_packed", "weight_scale", "weight_scale_inv", "scales", "bias")
"""The name endings of the tensors that a checkpoint must have. vLLM can do without the others."""


class PartialUpdates:
    """Watches one worker's layerwise reload, and keeps or reports what the update leaves out."""

    def __init__(self) -> None:
        self._sent: set[int] = set()
        """The ids of the parameters that the update has sent."""
        self._lacking: dict[torch.nn.Module, str] = {}
        """The layers that got only some of their parts, each with a part that it did not get."""
        self._refused: list[torch.nn.Module] = []

    def begin(self) -> None:
        self._sent.clear()
        self._lacking.clear()
        self._refused.clear()

    @torch.no_grad()
    def may_rebuild(self, layer: torch.nn.Module, info: LayerReloadingInfo) -> bool:
        """Whether vLLM may rebuild the layer. A partly sent layer first gets its old weights.

        A quantized or repacked layer cannot get them. If it lacks a part, it must stay as it was.
        """
        if info.kernel_tensors is None:  # the layer is being loaded for the first time
            return True
        old = info.kernel_tensors[0] | info.kernel_tensors[1]
        self._sent.update(id(old[name]) for name, _ in info.loaded_weights if name in old)
        if info.load_numel >= (info.load_numel_total or 0):
            return True
        if part := _missing_part(layer, info):
            self._lacking[layer] = part
        new = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
        is_plain = type(getattr(layer, "quant_method", None)) in _PLAIN_METHODS and all(
            name in old and (old[name].shape, old[name].dtype) == (each.shape, each.dtype)
            for name, each in new.items()
        )
        if is_plain:
            materialize_layer(layer, info)
            for name in new.keys() - SKIP_TENSORS:
                getattr(layer, name).data.copy_(old[name])
        elif part:
            self._refused.append(layer)
            return False
        return True  # a quantized layer that has every part lacks only its padding

    def check_kept(self, model: torch.nn.Module) -> None:
        """Raise if `may_rebuild` refused a layer, because the update had only a part of it."""
        if self._refused:
            layer, self._refused = self._refused[0], []
            raise RaypoolError(
                f"the update has only a part of {_name_of(model, layer)}, without its "
                f"{self._lacking[layer]}. That layer is quantized or repacked, so it cannot keep "
                "the rest; send all of its tensors"
            )

    def check_whole(self, model: torch.nn.Module, preserved: Iterable[str]) -> None:
        """Raise if a layerwise update left out a weight. vLLM's direct reload has its own check."""
        if not self._sent:
            return
        missing = [f"{part} of {_name_of(model, layer)}" for layer, part in self._lacking.items()]
        for name, weight in model.named_parameters():
            is_preserved = any(fnmatchcase(name, pattern) for pattern in preserved)
            # A quantized model has scalar scales, which a checkpoint may leave out.
            if id(weight) not in self._sent and weight.numel() > 1 and not is_preserved:
                missing.append(name.replace(".base_layer.", "."))
        if missing:
            raise RaypoolError(
                f"the update lacks {missing[0]} and {len(missing) - 1} more. Send them all, as the "
                "last weights were lost in a sleep of level 2 or with their engines"
            )


def _missing_part(layer: torch.nn.Module, info: LayerReloadingInfo) -> str | None:
    """Name a tensor of the layer, or a shard of a fused tensor, that the update did not send."""
    calls = defaultdict[str, list[dict[str, Any]]](list)
    for name, bound in info.loaded_weights:
        calls[name].append(bound.arguments)
    for name in info.restore_metadata[0]:
        if name not in calls and name.endswith(_SUFFIXES):
            return name
    for name, arguments in calls.items():
        if shard := _missing_shard(layer, name, arguments):
            return f"{name} for {shard}"
    return None


def _missing_shard(layer: torch.nn.Module, name: str, calls: list[dict[str, Any]]) -> str | None:
    if "expert_id" in calls[0]:
        return _missing_expert(layer, name, calls)
    ids = [call.get("loaded_shard_id") for call in calls]
    sent = {each for group in ids for each in (group if isinstance(group, tuple) else [group])}
    if None in sent:  # the checkpoint has the tensor in one piece
        return None
    if isinstance(layer, QKVParallelLinear):
        return next((f"{shard}_proj" for shard in "qkv" if shard not in sent), None)
    if isinstance(layer, MergedColumnParallelLinear):
        shards = range(len(layer.output_sizes))
        return next((f"shard {shard}" for shard in shards if shard not in sent), None)
    return None


def _missing_expert(layer: Any, name: str, calls: list[dict[str, Any]]) -> str | None:
    """Name an expert's weight that was not sent. The calls may name other ranks' experts too."""
    if not name.endswith("weight") or calls[0]["shard_id"] is None:  # sent in one piece
        return None
    sent = {(call["expert_id"], call["shard_id"]) for call in calls}
    is_fused = name.startswith("w13") and layer.moe_config.is_act_and_mul
    shards = {"w1", "w3"} if is_fused else {shard for _, shard in sent}
    experts = {expert for expert, _ in sent}
    for expert in sorted(experts):
        for shard in sorted(shards):
            if (expert, shard) not in sent:
                return f"{shard} of expert {expert}"
    has_all_in_one = any(call["loaded_weight"].ndim == 3 for call in calls)
    if not has_all_in_one and len(experts) < len(getattr(layer, name)):
        return "some of the experts"
    return None


def _name_of(model: torch.nn.Module, layer: torch.nn.Module) -> str:
    names = (name for name, module in model.named_modules() if module is layer)
    return next(names, type(layer).__name__).removesuffix(".base_layer")
