"""vLLM's config for an engine without a tower."""

import os

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

from raypool.engine.vllm.connector import transfer_config
from raypool.engine.vllm.memory import fit_beside_encoder
from raypool.engine.vllm.ports import offset_ports
from raypool.engine.vllm.text_model import class_overrides
from raypool.protocol.neighbours import Neighbours
from raypool.types import Resolved
from raypool.vllm_compat.args import engine_config, model_config


def towerless_config(resolved: Resolved, neighbours: Neighbours) -> VllmConfig:
    config, overrides = resolved.config, dict[str, object]()
    worker = "UpdatableWorker" if config.engine.updatable else "TowerlessWorker"
    if not resolved.has_tower:
        overrides["model_class_overrides"] = class_overrides(model_config(config))
    if config.engine.updatable and config.engine.gpus > 1:
        overrides["mm_encoder_tp_mode"] = "data"  # so that one rank has the whole tower
    vllm_config = engine_config(
        config,
        worker_cls=f"raypool.engine.vllm.worker.{worker}",
        ec_transfer_config=transfer_config(),
        skip_mm_profiling=True,
        **overrides,
    )
    vllm_config.compilation_config.cudagraph_mm_encoder = False
    fit_beside_encoder(vllm_config.cache_config, neighbours.gpu)
    offset_ports(vllm_config, neighbours.index)
    if config.engine.threads is None and not current_platform.is_cpu():
        # Each rank then loads with the threads that the launcher gave it, and serves on one. This
        # is set only now, as building the config warns of it as an unknown variable.
        os.environ[OMP_NUM_THREADS_SET_BY_VLLM] = "1"
    return vllm_config
