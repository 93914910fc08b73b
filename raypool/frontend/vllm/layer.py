"""Builds vLLM's handlers for one pool, with the pool's renderer and engine client in place."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeAlias

from starlette.datastructures import State
from vllm.entrypoints.common.cli_args import init_parser_plugin
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
)
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.lora.request import LoRARequest

from raypool.errors import BadRequestError, UnsupportedError, suggestion
from raypool.frontend.context import current_request, new_request
from raypool.frontend.path import RequestPath
from raypool.frontend.pool_client import PoolClient
from raypool.frontend.training import TrainerClient
from raypool.frontend.vllm.anthropic_blocks import AnthropicBlocks
from raypool.frontend.vllm.client import PoolEngineClient
from raypool.frontend.vllm.handlers import PoolModels, PoolResponses
from raypool.frontend.vllm.messages import take_media
from raypool.frontend.vllm.pooling.bodies import hold_pooling_media
from raypool.frontend.vllm.pooling.handlers import install_pooling
from raypool.frontend.vllm.prompts import Prompts
from raypool.frontend.vllm.renderer import PoolRenderer
from raypool.frontend.vllm.response_items import with_joined_parts
from raypool.frontend.vllm.tokens import PoolRender, PoolTokens
from raypool.protocol.pool import PoolInfo
from raypool.vllm_compat import private
from raypool.vllm_compat.args import frontend_config, serve_args
from raypool.vllm_compat.errors import checked, from_response, translated
from raypool.vllm_compat.routes import GENERATE_TASKS, route_at, wrong_task

ChatAnswer: TypeAlias = ChatCompletionResponse
_FOR_OTHER_ENCODERS = ("ec_transfer_params", "encode_media_fragment", "return_prompt_features")
"""The request fields with which vLLM's own encoder servers hand embeddings to its engines."""
_FORWARDED_PROMPT = {"prompt_token_ids", "prompt_features"}
_FOR_OPENAIS_RECORDS = {"metadata", "safety_identifier", "service_tier", "store"}
_FOR_OPENAIS_RECORDS |= {"prompt_cache_key", "prompt_cache_retention"}
"""Fields that do not affect the answer even at OpenAI, and that OpenAI batch files often have."""
_HINTS = {
    "max_new_tokens": "; did you mean 'max_tokens'?",
    "sampling_params": "; pass its fields as keywords, such as max_tokens=64",
}


class OpenAILayer:
    """A front end's vLLM handlers, and the checks on a request's body before they read it."""

    def __init__(self, info: PoolInfo) -> None:
        """Blocks while the tokenizer and the processor load."""
        self.info = info
        self.args = args = serve_args(info.resolved.config)
        args.max_model_len = info.max_model_len
        args.lora_modules = None  # the supervisor has already loaded them
        # vLLM would look for the KV connector in the front end's config, which has none.
        args.enable_prompt_token_ids |= private.connector_reuses_token_ids(args)
        init_parser_plugin(args)
        vllm_config = frontend_config(args)
        args.structured_outputs_config = vllm_config.structured_outputs_config
        self.prompts = Prompts(vllm_config, info)
        if info.engine:
            vllm_config.scheduler_config.max_num_seqs = info.engine.max_num_seqs
        self._is_pooling = vllm_config.model_config.runner_type == "pooling"
        self.tasks: tuple[str, ...] = ("generate",)
        self.task: str | None = "generate"
        """As in `EngineInfo`. Only an engine can tell what a pooling model does."""
        if self._is_pooling:
            self.tasks = info.engine.tasks if info.engine else ()
            self.task = info.engine.task if info.engine else None
        self.state = State()
        """Where vLLM keeps its handlers."""

    async def connect(
        self, path: RequestPath, pool: PoolClient, trainer: Callable[[int | None], TrainerClient]
    ) -> None:
        """Have vLLM build its handlers, and connect them to this pool."""
        PoolRenderer.install(self.prompts, path)
        client = PoolEngineClient(self.prompts, path, trainer)
        with new_request():  # vLLM renders a few prompts of its own, for its render fingerprint
            await init_app_state(client, self.state, self.args, self.tasks)
        PoolModels.install(self.state.openai_serving_models, pool)
        if self.task == "generate":
            PoolTokens.install(self.state.serving_tokens, self.prompts, path)
            PoolRender.install(self.state.serving_render, self.prompts, path)
            private.extend(self.state.openai_serving_responses, PoolResponses)
        elif self.task:
            install_pooling(self.state, self.prompts, path)

    def require_task(self, call: str, needed: tuple[str, ...]) -> None:
        """Refuse a call from Python that the pool's model cannot answer."""
        if self.task not in needed:
            raise UnsupportedError(f"this pool cannot {call}: {wrong_task(self.task, needed)}")

    def screen(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return the body for vLLM to read. Refuse any field that would have no effect."""
        config, body = self.info.resolved.config, dict(body)
        refused = dict.fromkeys(_FOR_OTHER_ENCODERS, "embeddings come from the pool's own encoders")
        if self.info.engine and not self._takes_kv_params(body.get("kv_transfer_params")):
            refused["kv_transfer_params"] = "the engines have no kv_transfer_config"
        if self.prompts.model_config.hf_config.model_type != "gpt_oss":
            refused["previous_input_messages"] = "vLLM reads it only for gpt-oss; use `input`"
        for name, reason in refused.items():
            if body.pop(name, None):
                raise BadRequestError(f"{name} cannot be set per request: {reason}", param=name)
        # A request need not be trusted to repeat the pool's own settings.
        if body.get("mm_processor_kwargs") == config.processor:
            del body["mm_processor_kwargs"]
        if isinstance(features := body.get("features"), dict):  # the same values are in the layout
            body["features"] = {k: v for k, v in features.items() if k != "mm_metadata"}
        return body

    def _takes_kv_params(self, params: object) -> bool:
        """Whether `kv_transfer_params` has an effect. Without a connector, only token ids do."""
        if self.args.kv_transfer_config:
            return True
        has_only_ids = isinstance(params, dict) and params.keys() <= _FORWARDED_PROMPT
        return has_only_ids and self.args.enable_prompt_token_ids

    def hold_content(self, route: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """Rewrite the body so that vLLM drops no content part. The request holds the media."""
        if self._is_pooling:
            return hold_pooling_media(route, body, bool(self.info.encoder.embeddings_width))
        if route_at(route).takes_anthropic_blocks:
            blocks = AnthropicBlocks()
            current_request().held = blocks.documents
            return blocks.rewritten(body)
        if "messages" in body:
            return {**body, "messages": self.hold_media(body["messages"])}
        return with_joined_parts(body)

    def hold_media(self, messages: Any) -> list[Any]:
        """Replace the messages' media with stubs, and hold it in the request for the renderer.

        vLLM's request classes would refuse bytes, paths and some spellings that the pool takes.
        """
        if not isinstance(messages, list | tuple) or not messages:
            raise BadRequestError("messages must be a non-empty list", param="messages")
        takes_embeddings = bool(self.info.encoder.embeddings_width)
        stubbed, current_request().held = take_media(messages, takes_embeddings)
        return stubbed

    async def chat(self, messages: Any, params: Mapping[str, Any]) -> ChatAnswer:
        """What /v1/chat/completions does, without HTTP."""
        request = self.chat_request(messages, params)
        return await checked(self.state.openai_serving_chat.create_chat_completion(request))

    async def stream(self, messages: Any, params: Mapping[str, Any]) -> AsyncGenerator[str, None]:
        """The JSON of each chunk of a chat whose `stream` is set. An error is raised."""
        request, chat = self.chat_request(messages, params), self.state.openai_serving_chat
        async with aclosing(await checked(chat.create_chat_completion(request))) as events:
            async for event in events:
                data = event.removeprefix("data: ").strip()
                if data.startswith('{"error"'):
                    failure = from_response(ErrorResponse.model_validate_json(data))
                    raise current_request().failure or failure
                if data.startswith("{"):
                    yield data

    def chat_request(self, messages: Any, params: Mapping[str, Any]) -> ChatCompletionRequest:
        """Build a chat request. Refuse unknown parameters, which vLLM would silently ignore."""
        self.require_task("chat", GENERATE_TASKS)
        if "messages" in params:
            raise BadRequestError("messages is not a parameter; pass it first", param="messages")
        body = self.screen(params) | {"messages": self.hold_media(messages)}
        with translated():
            request = ChatCompletionRequest.model_validate(body)
        for name, value in (request.model_extra or {}).items():
            if value is not None and name not in _FOR_OPENAIS_RECORDS:
                hint = _HINTS.get(name) or suggestion(name, ChatCompletionRequest.model_fields)
                raise BadRequestError(f"{name} is not a field of a chat request{hint}", param=name)
        return request

    def knows(self, model: object) -> bool:
        adapters = self.state.openai_serving_models.lora_requests
        return self.is_base_model(model) or str(model) in adapters

    def is_base_model(self, model: object) -> bool:
        return self.state.openai_serving_models.is_base_model(model)

    async def adapter(self, model: str | None) -> LoRARequest | None:
        """Look up an adapter. Returns `None` for the base model, and raises for an unknown name."""
        models = self.state.openai_serving_models
        if (adapter := models.lora_requests.get(model)) is None:
            await checked(models.registry.check_model(model))
        return adapter
