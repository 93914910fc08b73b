"""The second seam: the part of vLLM's `EngineClient` that its routers and handlers use."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from functools import partialmethod
from typing import TYPE_CHECKING, Any

from opentelemetry import propagate, trace
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput

from raypool.frontend.context import addressed_engine, current_request, reported
from raypool.frontend.vllm.prompts import Prompts
from raypool.protocol.engine import Generation
from raypool.protocol.training import PauseMode
from raypool.training.weights import CHECKSUM

if TYPE_CHECKING:
    from raypool.frontend.frontend import Frontend
    from raypool.frontend.path import RequestPath


class PoolEngineClient:
    errored = False
    """A pool outlives its engines."""

    def __init__(self, prompts: Prompts, path: "RequestPath", frontend: "Frontend") -> None:
        self.vllm_config, self.model_config = prompts.vllm_config, prompts.model_config
        self.renderer, self.input_processor = prompts.renderer, prompts.input_processor
        self._path, self._frontend = path, frontend

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """Each engine applies its own limits later, and a response waits for its word."""

    async def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        request, engine = current_request(), options.pop("data_parallel_rank", None)
        engine = engine if (addressed := addressed_engine.get()) is None else addressed
        if trace.get_current_span().is_recording():  # vLLM's span then stands beside the pool's
            options["trace_headers"] = {}
            propagate.inject(options["trace_headers"])
        outputs = self._path.generate(Generation(request_id, prompt, params, options, engine))
        with reported():
            async with aclosing(outputs):
                first = None
                async for output in outputs:
                    first, request.has_output = first or output, True
                    output.prompt, output.prompt_token_ids = first.prompt, first.prompt_token_ids
                    yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        request_ids = [request_id] if isinstance(request_id, str) else [*request_id]
        await self._frontend.engines.abort(request_ids, addressed_engine.get())

    async def pause_generation(self, *, mode: PauseMode, clear_cache: bool) -> None:
        await self._control("pause", mode, clear_cache)

    async def init_weight_transfer_engine(self, request: Any) -> None:
        await self._control("init_weight_transfer_engine", request.init_info)

    async def update_weights(self, request: Any) -> None:
        await self._control("update_weights", request.update_info)

    async def add_lora(self, request: LoRARequest) -> bool:
        """For an adapter that one of vLLM's resolvers has found, as any front end's may."""
        await self._control("load_lora_adapter", request.lora_name, request.lora_path, True)
        return True  # a failure raises

    async def _control(self, name: str, *args: Any, **kwargs: Any) -> Any:
        trainer = self._frontend.trainer(addressed_engine.get())
        with reported():
            return await getattr(trainer, name)(*args, **kwargs)

    resume_generation = partialmethod(_control, "resume")
    is_paused = is_sleeping = partialmethod(_control, "is_paused")
    compute_weight_checksums = partialmethod(_control, "collective_rpc", CHECKSUM)
    sleep = partialmethod(_control, "sleep")
    wake_up = partialmethod(_control, "wake_up")
    release_kv_cache_memory = partialmethod(_control, "release_kv_cache_memory")
    collective_rpc = partialmethod(_control, "collective_rpc")
    shutdown_weight_transfer_engine = partialmethod(_control, "shutdown_weight_transfer_engine")
    start_weight_update = partialmethod(_control, "start_weight_update")
    start_draft_weight_update = partialmethod(_control, "start_draft_weight_update")
    finish_weight_update = partialmethod(_control, "finish_weight_update")
    get_weight_version = partialmethod(_control, "get_weight_version")
    update_weight_version = partialmethod(_control, "update_weight_version")
    reset_prefix_cache = partialmethod(_control, "reset_prefix_cache")
    reset_mm_cache = partialmethod(_control, "reset_mm_cache")
    reset_encoder_cache = partialmethod(_control, "reset_encoder_cache")
    load_lora_adapter = partialmethod(_control, "load_lora_adapter")
    unload_lora_adapter = partialmethod(_control, "unload_lora_adapter")


def is_aborted(output: RequestOutput) -> bool:
    return any(sample.finish_reason == "abort" for sample in output.outputs)


def decoding_s(output: RequestOutput) -> float:
    """How long ago its first token came. An answer that does not stream arrives whole."""
    stats = output.metrics
    return stats.last_token_ts - stats.first_token_ts if stats else 0
