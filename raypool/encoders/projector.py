"""A projector from a safetensors file: one linear layer, or several with GELU between them."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from raypool.errors import ConfigError


def load_projector(path: str) -> torch.nn.Sequential:
    """Load each `NAME.weight` and optional `NAME.bias` as a layer, ordered by NAME's numbers."""
    try:
        tensors = load_file(Path(path).expanduser())
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"projector {path}: {error}") from None
    prefixes = [name.removesuffix("weight") for name in tensors if name.endswith("weight")]
    by_number = {tuple(map(int, re.findall(r"\d+", prefix))): prefix for prefix in prefixes}
    if len(by_number) < len(prefixes):
        raise ConfigError(f"projector {path}: number the layers, to give {prefixes} an order")
    projector = torch.nn.Sequential()
    for _, prefix in sorted(by_number.items()):
        weight, bias = tensors.pop(f"{prefix}weight"), tensors.pop(f"{prefix}bias", None)
        follows = not projector or weight.shape[1:] == (projector[-1].out_features,)
        if weight.ndim != 2 or not follows or (bias is not None and bias.shape != weight.shape[:1]):
            raise ConfigError(
                f"projector {path}: {prefix}weight, of shape {[*weight.shape]}, does not fit a "
                "chain of linear layers"
            )
        layer = torch.nn.Linear(*reversed(weight.shape), bias=bias is not None)
        layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
        projector.extend([torch.nn.GELU(), layer] if projector else [layer])
    if tensors or not projector:
        raise ConfigError(f"projector {path}: expected weights and biases, found {[*tensors]}")
    return projector.requires_grad_(False)
