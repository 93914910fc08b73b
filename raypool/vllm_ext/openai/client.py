"""The part of vLLM's `EngineClient` that its OpenAI layer uses."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, TypeAlias

from vllm.config import VllmConfig
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.v1.engine.input_processor import InputProcessor

from raypool.errors import RaypoolError
from raypool.types import Generation, PoolInfo
from raypool.vllm_ext.openai.renderer import layout_renderer

Forward: TypeAlias = Callable[[Generation], AsyncGenerator[RequestOutput, None]]
"""Runs a generation on an engine, with the rows of one request."""


class Client:
    """Each request takes a copy, and gives that its `forward`."""

    forward: Forward
    failure: RaypoolError | None = None
    errored = False

    def __init__(self, vllm_config: VllmConfig, info: PoolInfo) -> None:
        self.vllm_config = vllm_config
        self.model_config = vllm_config.model_config
        self.renderer, self.spans = layout_renderer(vllm_config, info)
        self.input_processor = InputProcessor(vllm_config, self.renderer)
        self._width = info.encoder.width

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """Each engine applies its own limits, and a response waits for its word."""

    async def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        engine = options.pop("data_parallel_rank", None)
        outputs = self.forward(Generation(request_id, prompt, params, options, self._width, engine))
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    yield output
        except RaypoolError as error:
            self.failure = error
            if error.status == 400:
                raise VLLMValidationError(str(error)) from error
            raise GracefulHTTPError(str(error), HTTPStatus(error.status)) from error


def decoding_s(output: RequestOutput) -> float:
    """How long ago its first token came. An answer that does not stream arrives whole."""
    stats = output.metrics
    return stats.last_token_ts - stats.first_token_ts if stats else 0
