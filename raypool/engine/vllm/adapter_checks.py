"""Loads an adapter in a worker, and finds the parts of it that vLLM would ignore or misapply."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from safetensors import safe_open
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.utils import is_base_embedding_weights
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from raypool.errors import describe
from raypool.protocol.training import Adapter
from raypool.vllm_compat import private
from raypool.vllm_compat.args import lora_request
from raypool.vllm_compat.modules import tower_modules

_RTOL, _ATOL = 0.01, 1e-6
"""Tolerances for comparing weights, as a trainer may hold the same weights in another dtype."""


class RankReport(TypedDict):
    """One rank's result of loading an adapter. A rank may hold only some of the model's layers."""

    fault: str | None
    matched: list[str]
    """The adapter's layers that this rank applies."""
    unmatched: dict[str, bool]
    """The adapter's other layers, each with whether it would change anything."""
    example: str
    """The name of a layer that this rank can adapt."""
    changes_tower: bool
    """Whether the adapter changes the tower or its connector."""


def load_adapter(model_runner: Any, adapter: Adapter) -> RankReport:
    """Check the adapter, and load it on this rank if it passes.

    Errors go in the report. If this raised, vLLM would leave the other ranks' answers unread.
    """
    manager = model_runner.lora_manager
    report = RankReport(fault=None, matched=[], unmatched={}, example="", changes_tower=False)
    request = lora_request(adapter)
    request.load_inplace = True  # vLLM's warm-up may have left a blank adapter with this id
    try:
        _inspect(model_runner, private.read_adapter(manager, request), report)
        if name := _changed_embeddings(model_runner.get_model(), Path(adapter.path)):
            report["fault"] = (
                f"its {name} differs from the model's, and vLLM would ignore it; merge it"
            )
        if report["matched"] and not report["fault"]:
            manager.add_adapter(request)
    except Exception as error:
        manager.remove_adapter(adapter.id)
        report["fault"] = describe(error)
    return report


def first_fault(ranks: Sequence[RankReport]) -> str | None:
    """Return the reason to refuse the adapter, or `None` if there is none."""
    for rank in ranks:
        if rank["fault"]:
            return rank["fault"]
    matched = {name for rank in ranks for name in rank["matched"]}
    unmatched = {name: changes for rank in ranks for name, changes in rank["unmatched"].items()}
    if not matched and not unmatched:
        return "it has no weights"
    # PEFT's usual targets also match layers that are not trained, whose weights stay at zero.
    ignored = [
        name
        for name, changes in unmatched.items()
        if name not in matched and (changes or not matched)
    ]
    if not ignored:
        return None
    others = f" and {len(ignored) - 1} more" if len(ignored) > 1 else ""
    return (
        f"it has weights for {ignored[0]}{others}, which vLLM would ignore, as the model has no "
        f"such layer that takes adapters. Those that do have names like {ranks[0]['example']}. "
        "Check the adapter's names, --lora-target-modules and --enable-lora-embedding-modules"
    )


def _inspect(model_runner: Any, weights: Any, report: RankReport) -> None:
    manager = private.lora_model_manager(model_runner.lora_manager)
    towers = _tower_prefixes(model_runner.get_model())
    shapes, in_tower = {}, set()
    for name, shape in _adaptable_layers(manager):
        report["example"] = report["example"] or name
        if layer := private.adapter_layer(manager, weights, name):
            shapes[layer.module_name] = shape
            if f"{name}.".startswith(towers):
                in_tower.add(layer.module_name)
    for name, layer in weights.loras.items():
        if fault := _layer_fault(layer, shapes.get(name)):
            report["fault"] = f"its layer {name} {fault}"
            return
        changes = bool(torch.any(layer.lora_a) and torch.any(layer.lora_b))
        if changes and (name in in_tower or f"{name}.".startswith(towers)):
            if obstacle := _tower_obstacle(model_runner):
                report["fault"] = (
                    f"it changes {name}, which is in the tower or its connector. {obstacle} "
                    "merge it and update the weights"
                )
                return
            report["changes_tower"] = True
        if name in shapes:
            report["matched"].append(name)
        else:
            report["unmatched"][name] = changes


def _tower_prefixes(model: Any) -> tuple[str, ...]:
    """How the names of the layers that make an item's embeddings begin."""
    names = tower_modules(model)
    if getattr(model, "supports_tower_connector_lora", False):
        mapping = model.get_mm_mapping()
        names += [*mapping.tower_model, *mapping.connector]
    return tuple(f"{name.removesuffix('.')}." for name in names)


def _tower_obstacle(model_runner: Any) -> str | None:
    """Say why the tower takes no adapters, as the start of a sentence, or `None` if it does."""
    if model_runner.lora_manager.supports_tower_connector_lora():
        return None
    if getattr(model_runner.get_model(), "supports_tower_connector_lora", False):
        return "Start the pool with --enable-tower-connector-lora, or"
    return "vLLM cannot adapt those in this model, so"


def _changed_embeddings(model: torch.nn.Module, folder: Path) -> str | None:
    """Return the name of an embedding layer in the adapter's file that differs from the model's.

    When PEFT adapts an embedding layer, it saves the whole layer, in case that was trained too.
    """
    if not (file := folder / "adapter_model.safetensors").is_file():
        return None
    layers = {
        name.removesuffix(".base_layer").rpartition(".")[2]: module
        for name, module in model.named_modules()
        if isinstance(module, VocabParallelEmbedding) and hasattr(module, "weight")
    }
    with safe_open(file, "pt") as saved:
        for name in filter(is_base_embedding_weights, saved.keys()):
            layer = layers.get(name.split(".")[-3])
            if layer is None or layer.weight.shape[1:] != (layer.embedding_dim,):
                continue  # the layer is on another rank, or quantized
            shard = layer.shard_indices
            rows = saved.get_slice(name)[shard.org_vocab_start_index : shard.org_vocab_end_index]
            own = layer.weight[: shard.num_org_elements].cpu()
            if rows.shape != own.shape or not own.allclose(rows.to(own.dtype), _RTOL, _ATOL):
                return name
    return None


def _adaptable_layers(manager: Any) -> Iterator[tuple[str, tuple[int | None, int] | None]]:
    """Yield each name that vLLM looks up in an adapter, with (outputs, inputs) if it is linear."""
    for name, module in manager.modules.items():
        layer = getattr(module, "base_layer", None)
        parts = manager.packed_modules.get(name, ())
        if not isinstance(layer, LinearBase):
            # PEFT keeps one of the two matrices of fused experts under `base_layer`.
            extra = [f"{name}.base_layer"] if name.endswith(".experts") else []
            yield from ((each, None) for each in (*parts, name, *extra))
            continue
        widths = _output_widths(layer)
        for index, part in enumerate(parts):
            yield part, (widths[index] if len(parts) == len(widths) else None, layer.input_size)
        yield name, (sum(widths), layer.input_size)


def _output_widths(layer: LinearBase) -> list[int]:
    """Return the widths as in the checkpoint. vLLM's sizes count heads repeated across ranks."""
    if isinstance(layer, QKVParallelLinear):
        heads = layer.total_num_kv_heads
        queries = layer.total_num_heads * layer.head_size
        return [queries, heads * layer.head_size, heads * layer.v_head_size]
    return list(getattr(layer, "output_sizes", None) or [layer.output_size])


def _layer_fault(layer: LoRALayerWeights, shape: tuple[int | None, int] | None) -> str | None:
    """Say what is wrong with an adapter's layer, if anything.

    The shapes are checked because vLLM would pad a matrix that is too small with zeros.
    """
    a, b = layer.lora_a, layer.lora_b
    if a is None or b is None:
        return f"has no {'lora_A' if a is None else 'lora_B'}"
    if not (a.isfinite().all() and b.isfinite().all()):
        return "has values that are not finite"
    if shape is None:
        return None
    outputs, inputs = shape
    if a.shape == (len(a), inputs) and b.shape == (outputs or len(b), len(a)):
        return None
    return (
        f"has matrices of {[*b.shape]} and {[*a.shape]}, and the model's layer has the shape "
        f"{[outputs or len(b), inputs]}; was it trained on another model?"
    )
