"""What a trainer makes of the tiny Qwen3-VL: new versions of its weights, and LoRA adapters."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

LAYER = "base_model.model.model.language_model.layers.0.self_attn.q_proj"
TOWER_LAYER = "base_model.model.model.visual.blocks.0.attn.proj"
CONNECTOR_LAYER = "base_model.model.model.visual.merger.linear_fc2"


def weights_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def write_versions(model, parent):
    """Folders, by what differs from the base."""
    base = weights_of(model)
    torch.manual_seed(1)
    noisy = {name: weight + 0.03 * torch.randn_like(weight) for name, weight in base.items()}
    changes = {"language": (False,), "tower": (True,), "both": (False, True)}
    for version, parts in changes.items():
        shutil.copytree(model, parent / version)
        changed = {name: w for name, w in noisy.items() if ("visual" in name) in parts}
        save_file(base | changed, parent / version / "model.safetensors")
    return {"base": model} | {version: str(parent / version) for version in changes}


def write_part(model, folder, *words):
    """A checkpoint with only the tensors whose names have one of these words."""
    part = {name: w for name, w in weights_of(model).items() if any(map(name.count, words))}
    save_file(part, shutil.copytree(model, folder) / "model.safetensors")
    return str(folder)


def write_adapter(folder, seed, layers=(LAYER,), rank=4, zero=()):
    """In PEFT's format."""
    folder.mkdir(exist_ok=True)
    rng, tensors = torch.Generator().manual_seed(seed), {}
    for layer in (*layers, *zero):
        scale = 0 if layer in zero else 0.3
        inputs = 512 if layer == CONNECTOR_LAYER else 128
        tensors[f"{layer}.lora_A.weight"] = 0.3 * torch.randn(rank, inputs, generator=rng)
        tensors[f"{layer}.lora_B.weight"] = scale * torch.randn(128, rank, generator=rng)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def write_merged(model, adapter, folder):
    """The model with the adapter added to its weights, which transformers can run."""
    weights, tensors = weights_of(model), load_file(Path(adapter) / "adapter_model.safetensors")
    change = tensors[f"{LAYER}.lora_B.weight"] @ tensors[f"{LAYER}.lora_A.weight"]
    weights[f"{LAYER.removeprefix('base_model.model.')}.weight"] += change
    save_file(weights, shutil.copytree(model, folder) / "model.safetensors")
    return str(folder)
