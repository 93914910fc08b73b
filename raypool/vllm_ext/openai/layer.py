"""vLLM's handlers for one pool, and the checks that all of their requests share."""

import asyncio
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

from pydantic import TypeAdapter
from starlette.datastructures import State
from vllm.entrypoints.common.cli_args import init_parser_plugin
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.inputs import EngineInput

from raypool.core.markers import Markers
from raypool.errors import BadRequestError, about_image
from raypool.media.sources import ImageSource
from raypool.types import Layouts, PoolInfo
from raypool.vllm_ext.config.args import frontend_config, serve_args
from raypool.vllm_ext.errors import checked, translated
from raypool.vllm_ext.openai.client import Client
from raypool.vllm_ext.openai.messages import has_parts, take_images
from raypool.vllm_ext.processor.marker_spans import TEXT_MODEL_MARKER

_adapter = cache(TypeAdapter)


class OpenAILayer:
    def __init__(self, info: PoolInfo, client: Client, state: State) -> None:
        self.info = info
        self.client = client
        self.state = state
        """Where vLLM keeps its handlers, and its options as `args`."""

    @classmethod
    async def create(cls, info: PoolInfo) -> Self:
        args = serve_args(info.resolved.config)
        args.max_model_len = info.max_model_len
        init_parser_plugin(args)
        client = await asyncio.to_thread(lambda: Client(frontend_config(args), info))
        if info.engine:
            client.vllm_config.scheduler_config.max_num_seqs = info.engine.max_num_seqs
        args.structured_outputs_config = client.vllm_config.structured_outputs_config
        state = State()
        await init_app_state(client, state, args, ("generate",))
        if info.resolved.has_tower:  # or the first render would build a processor on the loop
            parser = client.renderer.get_mm_processor().info.data_parser
            state.serving_render._placeholder_metadata_parser = parser
        return cls(info, client, state)

    def parse(self, kind: Any, body: Mapping[str, Any]) -> Any:
        """One of vLLM's requests. A field that would have no effect here is refused."""
        config = self.info.resolved.config
        refused = {"media_io_kwargs": "images have one decode path"}
        refused["ec_transfer_params"] = "rows come from the pool's own encoders"
        if body.get("mm_processor_kwargs") != config.processor:
            refused["mm_processor_kwargs"] = "the pool has one `processor` setting"
        if self.info.engine and not config.engine.args.get("kv_transfer_config"):
            refused["kv_transfer_params"] = "the engines have no kv_transfer_config"
        for name, reason in refused.items():
            if body.get(name):
                raise BadRequestError(f"{name} cannot be set per request: {reason}", param=name)
        body = {name: value for name, value in body.items() if name not in refused}
        body.pop("mm_processor_kwargs", None)
        with translated():
            if "prompt" in body and not self.info.resolved.has_tower:
                body["prompt"] = Markers([TEXT_MODEL_MARKER]).escape(body["prompt"])
            return _adapter(kind).validate_python(body)

    def parse_chat(self, kind: Any, body: Mapping[str, Any]) -> tuple[Any, list[ImageSource]]:
        """A request with messages, less its images; and the images."""
        messages = body.get("messages")
        if not isinstance(messages, list | tuple) or not messages:
            raise BadRequestError("messages must be a non-empty list", param="messages")
        messages, images = take_images([*messages], bool(self.info.encoder.embeddings_width))
        self.check_count(len(images))
        request = self.parse(kind, {**body, "messages": messages})
        for index, message in enumerate(request.messages):
            if has_parts(message):  # pydantic checks parts only as they are read
                with translated(f"messages.{index}.content"):
                    message["content"] = [*message["content"]]
        return request, images

    async def check_model(self, request: Any) -> None:
        await checked(self.state.serving_tokenization._check_model(request))

    def check_count(self, images: int) -> None:
        if images > self.info.max_images:
            raise BadRequestError(
                f"{images} images, but one prompt may have at most {self.info.max_images} "
                "(the model's limit, or limit_mm_per_prompt)"
            )

    def check_tokens(self, token_ids: list[int]) -> None:
        with translated():
            self.client.renderer.validate_token_ids(token_ids)

    def admit(self, prompt: EngineInput, images: Layouts) -> None:
        """Refuse a prompt unless an engine can run it."""
        assert self.info.engine is not None
        token_ids, budget = prompt["prompt_token_ids"], self.info.engine.encoder_budget
        with translated():
            self.client.input_processor._validate_prompt_len(len(token_ids), "decoder")
        # The engine makes this check too, but there a text model counts as a vision model, which
        # has some tokens beyond its table. It would die on one.
        self.check_tokens(token_ids)
        for index, (_, layout) in enumerate(images):
            if layout.cost > budget:  # vLLM's scheduler would never admit it
                cause = f"its {layout.cost} rows exceed the engine's encoder budget of {budget}"
                raise about_image(index, BadRequestError(cause))

    async def models(self) -> Any:
        return await self.state.openai_serving_models.show_available_models()

    def close(self) -> None:
        self.client.renderer.shutdown()
