"""vLLM's worker for this platform, as a pool needs it. Imported only by the engine's workers."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed

# The CPU worker patches torch as it is imported, so it comes first, and only on CPU.
if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

from raypool.engine.vllm.adapter_checks import RankReport, load_adapter
from raypool.engine.vllm.config import fit_default_share
from raypool.engine.vllm.large_items import encode_in_rank
from raypool.engine.vllm.updates import TakesUpdates
from raypool.protocol.training import Adapter
from raypool.vllm_compat.modules import tower_modules, unload, weight_bytes


class PoolWorker(Worker):
    """vLLM's worker, changed to free a tower that it never runs, and to leave room for embeddings.

    The added methods have a prefix, because a worker extension may share no name with the worker.
    """

    raypool_keeps_tower = False

    def load_model(self, **kwargs: Any) -> None:
        # vLLM skips a tower only when the image limit is 0, and that changes some language models.
        super().load_model(**kwargs)
        settings = self.vllm_config.ec_transfer_config.ec_connector_extra_config
        if not (self.raypool_keeps_tower or settings["keeps_tower"]):
            loaded = weight_bytes(model := self.get_model())
            unload(model, tower_modules(model))
            self.model_runner.model_memory_usage -= loaded - weight_bytes(model)
        # Hold this ballast while vLLM sizes its KV cache, so that room is left for embeddings.
        self._ballast = torch.empty(
            settings["ballast_bytes"], dtype=torch.uint8, device=self.device
        )

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        del self._ballast
        # Otherwise torch keeps the memory for this CUDA stream, and embeddings use another stream.
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        return times

    def disable_extensible_kv_cache(self) -> None:
        """vLLM calls this where the driver turns out to lack virtual memory."""
        self.cache_config.enable_extensible_kv_cache = False
        at_start = self.init_snapshot
        fit_default_share(self.cache_config, at_start.free_memory / at_start.total_memory)
        super().disable_extensible_kv_cache()

    def raypool_choose_random_stream(self, stream: int) -> None:
        """Sample as vLLM's data-parallel engine of this index would. Seeded requests ignore it."""
        set_random_seed(self.model_config.seed, stream)

    def raypool_encode(self, given: str, made: str, cost: int) -> str | None:
        return encode_in_rank(self, given, made, cost)

    def raypool_weight_bytes(self) -> int:
        return weight_bytes(self.get_model())

    def raypool_load_adapter(self, fields: dict[str, Any]) -> RankReport:
        return load_adapter(self.model_runner, Adapter(**fields))


class UpdatableWorker(TakesUpdates, PoolWorker):
    """A worker that always keeps the tower, so that updates load as in stock vLLM."""

    raypool_keeps_tower = True
