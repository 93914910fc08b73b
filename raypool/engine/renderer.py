"""vLLM's renderer, fed layouts instead of images."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.inputs import MultiModalInput
from vllm.model_executor.model_loader import get_model_cls
from vllm.renderers import BaseRenderer, ChatParams, renderer_from_config

from raypool.core.markers import Markers
from raypool.engine.layouts import expand
from raypool.engine.messages import name_images
from raypool.types import Key, Layout

_NUMBERED_MARKERS = 64
_images: ContextVar[Sequence[tuple[Key, Layout]]] = ContextVar("images")


@contextmanager
def showing(images: Sequence[tuple[Key, Layout]]) -> Iterator[None]:
    """Within this block, the stubs that this task renders stand for these images."""
    token = _images.set(images)
    try:
        yield
    finally:
        _images.reset(token)


def layout_renderer(vllm_config: VllmConfig) -> BaseRenderer:
    """vLLM chooses the renderer's class by model, so its two seams are set on the instance."""
    renderer = renderer_from_config(vllm_config)
    markers = Markers(_marker_strings(renderer))
    render_chat = renderer.render_chat_async

    async def render_chat_async(
        conversations: Sequence[list[Any]], params: ChatParams, *args: Any, **kwargs: Any
    ) -> Any:
        keys = [key for key, _ in _images.get()]
        named = [markers.escape(name_images(messages, keys)) for messages in conversations]
        # Tools and documents reach the template this way.
        params = replace(params, chat_template_kwargs=markers.escape(params.chat_template_kwargs))
        return await render_chat(named, params, *args, **kwargs)

    async def process_multimodal(token_ids: list[int], *_: Any, **__: Any) -> MultiModalInput:
        return await asyncio.get_running_loop().run_in_executor(
            renderer._mm_executor, expand, renderer.get_mm_processor(), token_ids, _images.get()
        )

    renderer.render_chat_async = render_chat_async
    renderer._process_multimodal_async = process_multimodal
    renderer._mm_warmup_done = True  # no pixel is ever processed here
    return renderer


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
