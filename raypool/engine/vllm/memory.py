"""How much of its device an engine may take, without a tower and perhaps beside one."""

from vllm.config import CacheConfig, VllmConfig

from raypool.errors import ConfigError
from raypool.protocol.neighbours import GpuShares

_COPIES_IN_A_STEP = 3
"""Of a step's rows, as a model with deepstack joins them, splits them and spreads them out."""


def fit_beside_encoder(cache: CacheConfig, gpu: GpuShares) -> None:
    """A share that the user has set is for the engine and the encoders on its GPU together."""
    if (share := cache.gpu_memory_utilization) is None:
        fit_default_share(cache, gpu.free)
    elif share > gpu.encoders:
        cache.gpu_memory_utilization = share - gpu.encoders
    else:
        raise ConfigError(
            f"engine.args.gpu_memory_utilization is {share:g}, and the encoder on the engine's GPU "
            f"takes {gpu.encoders:.2f} already. Raise it, or give encoders their own encoder.gpus"
        )


def fit_default_share(cache: CacheConfig, free_gpu_share: float) -> None:
    """vLLM's extensible KV cache takes what it finds free. Any other asks for a fixed share."""
    is_fixed = cache.gpu_memory_utilization is None and not cache.enable_extensible_kv_cache
    if is_fixed and free_gpu_share < 1:
        cache.gpu_memory_utilization = cache.resolved_gpu_memory_utilization - (1 - free_gpu_share)


def ballast_bytes(vllm_config: VllmConfig, cached_rows: int, row_bytes: int) -> int:
    """What rows can take on a device. vLLM measures that by running a tower, and there is none."""
    in_a_step = vllm_config.scheduler_config.max_num_batched_tokens
    return (cached_rows + _COPIES_IN_A_STEP * in_a_step) * row_bytes
