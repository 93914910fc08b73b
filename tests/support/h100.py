"""Prints what vLLM's CUDA platform makes of each config on stdin, as on a node of four H100s.

It runs in a process of its own, since vLLM chooses its platform once. No kernel is ever called.
"""

import json
import sys
from types import ModuleType

KERNELS = "_C _C_stable_libtorch _moe_C _moe_C_stable_libtorch"
KERNELS += " vllm_flash_attn._vllm_fa2_C vllm_flash_attn._vllm_fa3_C"
SUPPORTED = "scaled_mm_supports_block_fp8 scaled_mm_supports_fp8 scaled_mm_supports_fp4"
SUPPORTED += " group_gemm_supported"


def pretend():
    sys.modules.update({f"vllm.{name}": ModuleType(name) for name in KERNELS.split()})
    import torch
    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H100 80GB HBM3",
        "get_device_total_memory": 80 << 30,
        "device_count": 4,
        "is_pin_memory_available": False,
        "is_fully_connected": True,
        "is_cumem_allocator_available": True,
    }
    methods = {k: staticmethod(lambda *_, v=v, **__: v) for k, v in answers.items()}
    platforms._current_platform = type("H100", (NonNvmlCudaPlatform,), methods)()
    for name in SUPPORTED.split():
        setattr(torch.ops._C, f"cutlass_{name}", lambda _: True)


def describe(settings, free_share, encoders_share):
    from raypool import Config
    from raypool.encoders.registry import resolve
    from raypool.engine.vllm.config import ballast_bytes, pool_engine_config, skip_tower_profiling
    from raypool.protocol.engine import GpuShares, Neighbours
    from raypool.vllm_compat.args import tower_config

    def facts(config):
        speculation = config.speculative_config
        return {
            "ranks": config.parallel_config.world_size,
            "executor": config.parallel_config.distributed_executor_backend,
            "dtype": str(config.model_config.dtype),
            "quantization": config.model_config.quantization,
            "draft_tokens": speculation and speculation.num_speculative_tokens,
            "is_eager": config.model_config.enforce_eager,
            "share": round(config.cache_config.resolved_gpu_memory_utilization, 3),
            "sleeps": config.model_config.enable_sleep_mode,
            "tower_split": config.model_config.multimodal_config.mm_encoder_tp_mode,
            "step_tokens": config.scheduler_config.max_num_batched_tokens,
        }

    resolved = resolve(Config(**settings))
    engine = pool_engine_config(resolved, Neighbours(gpu=GpuShares(free_share, encoders_share)))
    skip_tower_profiling(engine, encodes=False)
    ballast = ballast_bytes(engine, cached_rows=16384, row_bytes=32 << 10)  # Qwen3-VL-8B's
    return {
        "engine": facts(engine),
        "tower": facts(tower_config(resolved.config)),
        "ballast": ballast,
    }


if __name__ == "__main__":
    pretend()
    print(json.dumps({name: describe(*case) for name, case in json.load(sys.stdin).items()}))
