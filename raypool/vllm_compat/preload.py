"""The parts of vLLM that the pool's actors need, for a process that imports them and then forks."""

from importlib import import_module

import torch
from vllm.utils.platform_utils import cuda_is_in_bad_fork

_MODULES = (
    "raypool.vllm_compat.identity",
    "raypool.engine.vllm.llm",
    "raypool.frontend.vllm.layer",
    "raypool.frontend.vllm.routers",
    "raypool.encoders.vllm.processor.decoders",
    "raypool.encoders.vllm.tower.model",
)


def preload() -> None:
    for name in _MODULES:
        import_module(name)


def has_lost_cuda() -> bool:
    """In a forked process, whether an import had started CUDA, which then cannot be used."""
    return cuda_is_in_bad_fork() and torch.cuda.device_count() > 0
