"""A model as an engine's worker holds it under `--enable-lora`, in the test's own process."""

from types import SimpleNamespace

import torch
from vllm.config import set_current_vllm_config
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.model_loader import get_model

from raypool import Config
from raypool.encoders.vllm.tower.model import Tower
from raypool.vllm_compat.args import engine_config


def model_runner(folder, adapts_tower=False, **args):
    """The parts of vLLM's model runner that adapters and weight updates go through."""
    if not torch.distributed.is_initialized():
        Tower(Config(model=folder))  # which sets up the process groups
    config = engine_config(Config(model=folder).with_engine_args(enable_lora=True, **args))
    config.lora_config.enable_tower_connector_lora = adapts_tower  # which a CPU's config refuses
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
        manager = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        model = manager.create_lora_manager(model, config)
    return SimpleNamespace(vllm_config=config, lora_manager=manager, get_model=lambda: model)
