"""The second seam: the part of vLLM's `EngineClient` that its routers and handlers use."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from opentelemetry import propagate, trace
from vllm.outputs import RequestOutput

from raypool.types import Generation
from raypool.vllm_ext.openai.context import current_request, reported
from raypool.vllm_ext.openai.prompts import Prompts

if TYPE_CHECKING:
    from raypool.frontend.engines import Engines
    from raypool.frontend.path import RequestPath


class PoolEngineClient:
    errored = False
    """A pool outlives its engines."""

    def __init__(self, prompts: Prompts, path: "RequestPath", engines: "Engines") -> None:
        self.vllm_config, self.model_config = prompts.vllm_config, prompts.model_config
        self.renderer, self.input_processor = prompts.renderer, prompts.input_processor
        self._path, self._engines = path, engines

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """Each engine applies its own limits later, and a response waits for its word."""

    async def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        request, engine = current_request(), options.pop("data_parallel_rank", None)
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
        await self._engines.abort([request_id] if isinstance(request_id, str) else [*request_id])

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        return await self._engines.reset("prefix", reset_running_requests, reset_connector)

    async def reset_mm_cache(self) -> None:
        await self._engines.reset("mm")

    async def reset_encoder_cache(self) -> None:
        await self._engines.reset("encoder")


def is_aborted(output: RequestOutput) -> bool:
    return any(sample.finish_reason == "abort" for sample in output.outputs)


def decoding_s(output: RequestOutput) -> float:
    """How long ago its first token came. An answer that does not stream arrives whole."""
    stats = output.metrics
    return stats.last_token_ts - stats.first_token_ts if stats else 0
