"""vLLM's config for an engine without a tower."""

from vllm.config import VllmConfig

from raypool.types import Resolved
from raypool.vllm_ext.config.args import engine_config, model_config
from raypool.vllm_ext.engine.connector import transfer_config
from raypool.vllm_ext.engine.memory import fit_beside_encoder
from raypool.vllm_ext.engine.text_model import class_overrides


def towerless_config(resolved: Resolved, free_gpu_share: float) -> VllmConfig:
    config, overrides = resolved.config, dict[str, object]()
    worker = "UpdatableWorker" if config.engine.updatable else "TowerlessWorker"
    if not resolved.has_tower:
        overrides["model_class_overrides"] = class_overrides(model_config(config))
    if config.engine.updatable and config.engine.gpus > 1:
        overrides["mm_encoder_tp_mode"] = "data"  # so that one rank has the whole tower
    vllm_config = engine_config(
        config,
        worker_cls=f"raypool.vllm_ext.engine.worker.{worker}",
        ec_transfer_config=transfer_config(),
        skip_mm_profiling=True,
        **overrides,
    )
    vllm_config.compilation_config.cudagraph_mm_encoder = False
    fit_beside_encoder(vllm_config.cache_config, free_gpu_share)
    return vllm_config
