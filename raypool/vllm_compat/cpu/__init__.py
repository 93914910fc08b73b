"""Plain PyTorch kernels that let the official vLLM wheel run without a GPU.

That wheel ships vLLM's whole CPU model runner, but not the compiled kernels that it calls. vLLM
imports this module in every process, so the module must stay quick to import.
"""

import logging

_NOTICES = {
    "torch.utils.cpp_extension": ("No CUDA runtime is found",),
    "vllm.config.model": ("Applying model_class_overrides",),
    "vllm.config.vllm": ("Enforce eager set", "Inductor compilation was disabled"),
    "vllm.platforms.cpu": ("Reset SSM cache type",),
    "vllm.utils.torch_utils": ("OMP_NUM_THREADS=%s is set",),
    "vllm.v1.worker.cpu_worker": ("%s is not found in LD_PRELOAD", "CPU backend doesn't allow"),
}


def detect() -> str | None:
    """The `vllm.platform_plugins` entry point: claim only a machine that vLLM has no platform for.

    A plugin outranks the built-in platforms, so it must ask them first. Otherwise it would shadow
    an accelerator or a real CPU build.
    """
    from vllm.platforms import builtin_platform_plugins

    if any(probe() is not None for probe in builtin_platform_plugins.values()):
        return None
    _mute_notices()
    return "raypool.vllm_compat.cpu.platform.ReferenceCpuPlatform"


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_NOTICES[record.name])


def _mute_notices() -> None:
    """Drop the warnings that every start on these kernels prints and nobody can act on."""
    for name in _NOTICES:
        logging.getLogger(name).addFilter(_is_news)
