"""The parts of stock vLLM that `raypool check` and `raypool bench` run for comparison."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import State
from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.pooling.pooling.protocol import PoolingChatRequest
from vllm.v1.engine.async_llm import AsyncLLM

from raypool.config import Config
from raypool.vllm_compat.args import engine_config, serve_args
from raypool.vllm_compat.errors import checked, translated


class StockLlm:
    """An unmodified vLLM engine with its own tower, which answers requests without HTTP."""

    def __init__(self, config: Config) -> None:
        """Blocks until the model is loaded."""
        self._args = serve_args(config)
        self._llm = AsyncLLM.from_vllm_config(engine_config(config), disable_log_stats=True)

    async def chat(self, bodies: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
        answers = []
        with translated():
            await init_app_state(self._llm, state := State(), self._args, ("generate",))
            for body in bodies:
                request = ChatCompletionRequest.model_validate(body)
                answer = await checked(state.openai_serving_chat.create_chat_completion(request))
                answers.append(answer.model_dump())
        return answers

    async def pool(self, bodies: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Answer as /pooling does."""
        answers = []
        with translated():
            tasks = await self._llm.get_supported_tasks()
            await init_app_state(self._llm, state := State(), self._args, tasks)
            for body in bodies:
                request = PoolingChatRequest.model_validate(body)
                answers.append(json.loads((await checked(state.serving_pooling(request))).body))
        return answers

    def close(self) -> None:
        self._llm.shutdown(timeout=5)


def publish_empty_patch(folder: str, version: int) -> None:
    """Act as the trainer of vLLM's `sparse_disk` transport, with an update that changes nothing."""
    save_sparse_patches([], folder, version)
