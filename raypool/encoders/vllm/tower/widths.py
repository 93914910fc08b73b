"""Gives all of a pool's embeddings one width, for a model whose towers have two.

Deepstack appends features for the first layers to an image's embeddings, and Qwen3-Omni's audio
embeddings have no such features. The pool holds zeros in their place, which is also what the model
adds to those layers for audio. An engine's ranks cut the zeros off again, because the model tells
audio from images by the width. With them, it fails on a step in which one request's audio lies
between the videos of two others.
"""

import torch
from vllm.config import ModelConfig

from raypool.vllm_compat.support import deepstack_levels


def with_audio_padding(rows: torch.Tensor, model: ModelConfig) -> torch.Tensor:
    """Pad audio embeddings to the pool's width. Any others are returned as they are."""
    levels = deepstack_levels(model) if hasattr(model.hf_config, "audio_config") else 0
    if not levels or rows.shape[-1] != model.get_inputs_embeds_size():
        return rows
    return torch.nn.functional.pad(rows, (0, levels * rows.shape[-1]))


def without_audio_padding(rows: torch.Tensor, model: ModelConfig) -> torch.Tensor:
    """Undo `with_audio_padding`, for embeddings that are known to be of audio."""
    return rows[:, : model.get_inputs_embeds_size()] if deepstack_levels(model) else rows
