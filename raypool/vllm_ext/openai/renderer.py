"""vLLM's renderer, fed layouts instead of images."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

from vllm.config import VllmConfig
from vllm.inputs import MultiModalInput
from vllm.model_executor.model_loader import get_model_cls
from vllm.renderers import BaseRenderer, ChatParams, renderer_from_config

from raypool.core.markers import Markers
from raypool.types import Layouts, PoolInfo
from raypool.vllm_ext.openai.messages import name_images, write_markers
from raypool.vllm_ext.processor.layouts import ProcessorSpans
from raypool.vllm_ext.processor.marker_spans import TEXT_MODEL_MARKER, MarkerSpans
from raypool.vllm_ext.processor.spans import Spans

T = TypeVar("T")
_NUMBERED_MARKERS = 64
_images: ContextVar[Layouts] = ContextVar("images")


@contextmanager
def showing(images: Layouts) -> Iterator[None]:
    """Within this block, the stubs that this task renders stand for these images."""
    token = _images.set(images)
    try:
        yield
    finally:
        _images.reset(token)


def layout_renderer(vllm_config: VllmConfig, info: PoolInfo) -> tuple[BaseRenderer, Spans]:
    """vLLM chooses the renderer's class by model, so its seams are set on the instance."""
    model, has_tower = vllm_config.model_config, info.resolved.has_tower
    slots = None
    if info.resolved.config.encoder.backend != "vllm":
        find_slots = MarkerSpans.of_vision_model if has_tower else MarkerSpans.of_text_model
        slots = find_slots(model, info.encoder.image_token_id)
    renderer = renderer_from_config(vllm_config)
    spans = slots or ProcessorSpans(renderer.get_mm_processor())
    markers = Markers(_marker_strings(renderer) if has_tower else [TEXT_MODEL_MARKER])
    render_text = renderer.render_messages_async

    async def render_messages(messages: list[Any], params: ChatParams) -> Any:
        keys, messages = [key for key, _ in _images.get()], markers.escape(messages)
        # Tools and documents reach the template this way.
        params = replace(params, chat_template_kwargs=markers.escape(params.chat_template_kwargs))
        if has_tower:
            return await render_text(name_images(messages, keys), params)
        conversation, prompt = await render_text(write_markers(messages, TEXT_MODEL_MARKER), params)
        if keys:  # this sends the prompt on to `process_multimodal`
            prompt["multi_modal_data"] = {"image": [None] * len(keys)}
        return conversation, prompt

    async def process_multimodal(token_ids: list[int], *_: Any, **__: Any) -> MultiModalInput:
        return await off_loop(renderer, spans.expand, token_ids, _images.get())

    renderer.render_messages_async = render_messages
    renderer._process_multimodal_async = process_multimodal
    renderer._mm_warmup_done = True  # no pixel is ever processed here
    return renderer, spans


async def off_loop(renderer: BaseRenderer, work: Callable[..., T], *args: Any) -> T:
    """On the one thread that may use the renderer's processor."""
    return await asyncio.get_running_loop().run_in_executor(renderer._mm_executor, work, *args)


def _marker_strings(renderer: BaseRenderer) -> set[str]:
    """The model's placeholder, and each special token within it."""
    model = get_model_cls(renderer.model_config)
    # A few families number their placeholders.
    whole = {model.get_placeholder_str("image", n) for n in range(1, _NUMBERED_MARKERS + 1)}
    whole.add(renderer.get_mm_processor().dummy_inputs.get_dummy_text({"image": 1}))
    placeholders = {text.strip() for text in whole if text}
    special = renderer.get_tokenizer().get_added_vocab()
    inner = {token for token in special if token.strip() and any(token in p for p in placeholders)}
    return placeholders | inner
