"""The engine client through which vLLM's routers and handlers reach the pool."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any, Concatenate, ParamSpec, TypeVar

from opentelemetry import propagate, trace
from vllm.lora.request import LoRARequest
from vllm.outputs import PoolingRequestOutput, RequestOutput

from raypool.frontend.context import addressed_engine, current_request, reported
from raypool.frontend.path import RequestPath
from raypool.frontend.training import TrainerClient
from raypool.frontend.vllm.prompts import Prompts
from raypool.protocol.engine import Generation
from raypool.protocol.training import PauseMode
from raypool.vllm_compat.names import Method

T = TypeVar("T")
P = ParamSpec("P")


def _forwarded(
    method: Callable[Concatenate[TrainerClient, P], Awaitable[T]],
) -> Callable[Concatenate["PoolEngineClient", P], Awaitable[T]]:
    """Make an `EngineClient` method that passes its arguments to this method of `TrainerClient`."""

    async def forward(self: "PoolEngineClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with reported():
            return await method(self._trainer(), *args, **kwargs)

    return forward


class PoolEngineClient:
    """Implements, over a pool, the part of vLLM's `EngineClient` that the API layer uses."""

    errored = False
    """Always false, because a pool replaces an engine that dies."""

    def __init__(
        self,
        prompts: Prompts,
        path: RequestPath,
        trainer_for: Callable[[int | None], TrainerClient],
    ) -> None:
        self.vllm_config, self.model_config = prompts.vllm_config, prompts.model_config
        self.renderer, self.input_processor = prompts.renderer, prompts.input_processor
        self._path, self._trainer_for = path, trainer_for

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """Do nothing. Each engine applies its own limits, and no response starts before then."""

    async def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        request = current_request()
        outputs = self._path.generate(_generation(request_id, prompt, params, options))
        with reported():
            async with aclosing(outputs):
                first = None
                async for output in outputs:
                    first, request.has_output = first or output, True
                    output.prompt, output.prompt_token_ids = first.prompt, first.prompt_token_ids
                    yield output

    async def encode(
        self, prompt: Any, pooling_params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Run a prompt through a pooling model. Its one output is a vector, a matrix or a score."""
        generation = _generation(request_id, prompt, pooling_params, options, is_pooling=True)
        with reported():
            async with aclosing(self._path.generate(generation)) as outputs:
                async for output in outputs:
                    current_request().has_output = True
                    yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        request_ids = [request_id] if isinstance(request_id, str) else [*request_id]
        await self._trainer().engines.abort(request_ids, addressed_engine.get())

    async def pause_generation(self, *, mode: PauseMode, clear_cache: bool) -> None:
        with reported():
            await self._trainer().pause(mode, clear_cache)

    async def init_weight_transfer_engine(self, request: Any) -> None:
        with reported():
            await self._trainer().init_weight_transfer_engine(request.init_info)

    async def update_weights(self, request: Any) -> None:
        with reported():
            await self._trainer().update_weights(request.update_info)

    async def compute_weight_checksums(self) -> list[Any]:
        return await self.collective_rpc(Method.CHECKSUM)

    async def add_lora(self, request: LoRARequest) -> bool:
        """Load an adapter that one of vLLM's resolvers has found.

        It loads in place, because another front end may have found the same adapter.
        """
        await self.load_lora_adapter(request.lora_name, request.lora_path, True)
        return True  # a failure raises

    resume_generation = _forwarded(TrainerClient.resume)
    is_paused = is_sleeping = _forwarded(TrainerClient.is_paused)
    sleep = _forwarded(TrainerClient.sleep)
    wake_up = _forwarded(TrainerClient.wake_up)
    release_kv_cache_memory = _forwarded(TrainerClient.release_kv_cache_memory)
    collective_rpc = _forwarded(TrainerClient.collective_rpc)
    shutdown_weight_transfer_engine = _forwarded(TrainerClient.shutdown_weight_transfer_engine)
    start_weight_update = _forwarded(TrainerClient.start_weight_update)
    start_draft_weight_update = _forwarded(TrainerClient.start_draft_weight_update)
    finish_weight_update = _forwarded(TrainerClient.finish_weight_update)
    get_weight_version = _forwarded(TrainerClient.get_weight_version)
    update_weight_version = _forwarded(TrainerClient.update_weight_version)
    reset_prefix_cache = _forwarded(TrainerClient.reset_prefix_cache)
    reset_mm_cache = _forwarded(TrainerClient.reset_mm_cache)
    reset_encoder_cache = _forwarded(TrainerClient.reset_encoder_cache)
    load_lora_adapter = _forwarded(TrainerClient.load_lora_adapter)
    unload_lora_adapter = _forwarded(TrainerClient.unload_lora_adapter)

    def _trainer(self) -> TrainerClient:
        """A client for the engine that the request's URL addresses, or else for all engines."""
        return self._trainer_for(addressed_engine.get())


def _generation(
    request_id: str, prompt: Any, params: Any, options: dict[str, Any], is_pooling: bool = False
) -> Generation:
    engine = options.pop("data_parallel_rank", None)
    engine = engine if (addressed := addressed_engine.get()) is None else addressed
    if trace.get_current_span().is_recording():  # put vLLM's span in the pool's trace
        options["trace_headers"] = {}
        propagate.inject(options["trace_headers"])
    return Generation(request_id, prompt, params, options, engine, is_pooling)
