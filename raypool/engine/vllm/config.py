"""vLLM's config for a pool's engine: its worker, its share of memory and its ports."""

import os
from typing import Any

from vllm import envs
from vllm.config import CacheConfig, VllmConfig
from vllm.distributed.kv_events import ZmqEventPublisher
from vllm.platforms import current_platform
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

from raypool.engine.vllm.connector import transfer_config
from raypool.engine.vllm.text_model import class_overrides
from raypool.errors import ConfigError
from raypool.protocol.engine import GpuShares, Neighbours
from raypool.protocol.pool import ResolvedModel
from raypool.vllm_compat.args import engine_config, model_config
from raypool.vllm_compat.names import Flag, Variable

_COPIES_IN_A_STEP = 3
"""How many copies of a step's embeddings can exist: deepstack joins, splits and scatters them."""


def pool_engine_config(resolved: ResolvedModel, neighbours: Neighbours) -> VllmConfig:
    config, overrides = resolved.config, dict[str, object]()
    if config.engine.adapts_tower and current_platform.uses_standalone_cpu_model_runner():
        raise ConfigError(
            f"engine.args.{Flag.ENABLE_TOWER_LORA}: it needs a GPU, as vLLM's CPU runner applies "
            "no adapter to a tower"
        )
    worker = "UpdatableWorker" if config.engine.updatable else "PoolWorker"
    if not resolved.has_tower:
        overrides["model_class_overrides"] = class_overrides(model_config(config))
    # vLLM refuses this mode together with adapters of the tower.
    if config.engine.updatable and config.engine.gpus > 1 and not config.engine.adapts_tower:
        overrides["mm_encoder_tp_mode"] = "data"  # so that one rank has the whole tower
    vllm_config = engine_config(
        config,
        worker_cls=f"raypool.engine.vllm.worker.{worker}",
        ec_transfer_config=transfer_config(),
        **overrides,
    )
    vllm_config.compilation_config.cudagraph_mm_encoder = False
    fit_beside_encoder(vllm_config.cache_config, neighbours.gpu)
    offset_ports(vllm_config, neighbours.index)
    if config.engine.threads is None and not current_platform.is_cpu():
        # With this variable, each rank loads with the threads that the launcher gave it, and serves
        # on one thread. It is set this late because building the config would warn that it is
        # unknown.
        os.environ[OMP_NUM_THREADS_SET_BY_VLLM] = "1"
    return vllm_config


def fit_beside_encoder(cache: CacheConfig, gpu: GpuShares) -> None:
    """Lower the engine's `gpu_memory_utilization` to leave room for the encoders on its GPU.

    A value that the user has set covers the engine and those encoders together.
    """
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
    """Lower vLLM's default `gpu_memory_utilization` by the share of the GPU that is in use.

    vLLM's extensible KV cache needs no such change, because it takes whatever memory is free.
    """
    is_fixed = cache.gpu_memory_utilization is None and not cache.enable_extensible_kv_cache
    if is_fixed and free_gpu_share < 1:
        cache.gpu_memory_utilization = cache.resolved_gpu_memory_utilization - (1 - free_gpu_share)


def skip_tower_profiling(vllm_config: VllmConfig, encodes: bool) -> None:
    """Have vLLM run its worst case through the tower only if a GPU must keep memory for that."""
    if not encodes or current_platform.is_cpu():
        vllm_config.model_config.multimodal_config.skip_mm_profiling = True


def ballast_bytes(vllm_config: VllmConfig, cached_rows: int, row_bytes: int) -> int:
    """Return how much device memory to reserve for embeddings while vLLM sizes its KV cache.

    vLLM measures this by running the tower, so only an engine that skips that run needs a ballast.
    """
    if not vllm_config.model_config.multimodal_config.skip_mm_profiling:
        return 0
    in_a_step = vllm_config.scheduler_config.max_num_batched_tokens
    return (cached_rows + _COPIES_IN_A_STEP * in_a_step) * row_bytes


def offset_ports(vllm_config: VllmConfig, index: int) -> None:
    """Give an engine ports of its own for KV transfer and KV events.

    vLLM offsets each engine's ports by its data-parallel index. A pool's engines are independent,
    so they all have index 0. Call this once, in the engine's actor, whose child processes inherit
    the environment variables that it sets.
    """
    if events := vllm_config.kv_events_config:
        offset = ZmqEventPublisher.offset_endpoint_port
        events.endpoint = offset(events.endpoint, index)
        events.replay_endpoint = offset(events.replay_endpoint, index)
    if transfer := vllm_config.kv_transfer_config:
        _rename(vars(transfer), f"_dp{index}")
        steps = {
            Variable.NIXL_PORT: 1,
            Variable.P2P_PORT: 1,
            Variable.MOONCAKE_PORT: vllm_config.parallel_config.tensor_parallel_size,
        }
        for name, step in steps.items():
            os.environ[name] = str(getattr(envs, name) + index * step)


def _rename(connector: dict[str, Any], suffix: str) -> None:
    """Add the suffix to the ids of a KV connector, and of every connector nested in it."""
    if "engine_id" in connector:  # a nested connector may inherit its parent's id
        connector["engine_id"] = f"{connector['engine_id']}{suffix}"
    extra = connector.setdefault("kv_connector_extra_config", {})
    # Mooncake's store connector names a Unix socket after `lookup_rpc_port`.
    if connector.get("kv_connector") == "MooncakeStoreConnector":
        extra["lookup_rpc_port"] = f"{extra.get('lookup_rpc_port', 0)}{suffix}"
    for child in extra.get("connectors", ()):
        _rename(child, suffix)
