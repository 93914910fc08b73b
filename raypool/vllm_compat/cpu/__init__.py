"""Plain PyTorch kernels that let the official vLLM wheel run without a GPU.

That wheel ships vLLM's whole CPU model runner, but not the compiled kernels that it calls. vLLM
imports this module in every process, so it stays light.
"""

from raypool.vllm_compat.cpu.notices import mute


def detect() -> str | None:
    """The `vllm.platform_plugins` entry point: claim only a machine that vLLM has no platform for.

    A plugin outranks the built-in platforms, so it must ask them first. Otherwise it would shadow
    an accelerator or a real CPU build.
    """
    from vllm.platforms import builtin_platform_plugins

    if any(probe() is not None for probe in builtin_platform_plugins.values()):
        return None
    mute()
    return "raypool.vllm_compat.cpu.platform.ReferenceCpuPlatform"
