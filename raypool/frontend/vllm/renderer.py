"""The renderer through which vLLM's handlers build prompts in a front end."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams

from raypool.encoders.vllm.processor.marker_spans import TEXT_MODEL_MARKER
from raypool.errors import BadRequestError, MarkerError
from raypool.frontend.context import current_request, reported
from raypool.frontend.path import RequestPath
from raypool.frontend.vllm.messages import (
    name_media,
    take_media,
    with_listed_parts,
    with_pages,
    write_markers,
)
from raypool.frontend.vllm.prompts import Prompts
from raypool.frontend.vllm.template_gaps import TemplateGaps
from raypool.protocol.media import Layouts, Part, PromptMedia
from raypool.vllm_compat import private
from raypool.vllm_compat.errors import HALF_A_CHARACTER, translated


class PoolRenderer(BaseRenderer):
    """vLLM's renderer, extended to get layouts from the pool, so that it never sees any media."""

    _prompts: Prompts
    _path: RequestPath
    _gaps: TemplateGaps

    @classmethod
    def install(cls, prompts: Prompts, path: RequestPath) -> None:
        renderer = private.extend(prompts.renderer, cls)
        renderer._prompts, renderer._path = prompts, path
        renderer._gaps = TemplateGaps()
        private.replace_media_processing(renderer, partial(prompts.off_loop, prompts.spans.expand))

    async def render_chat_async(
        self,
        conversations: Sequence[list[Any]],
        chat_params: ChatParams,
        tok_params: TokenizeParams | None = None,
        *,
        prompt_extras: dict[str, Any] | None = None,
        skip_mm_cache: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        """Render conversations. Every route that takes messages calls this, whatever its API."""
        # Tools and documents reach the template as its arguments.
        arguments = self._prompts.markers.escape(chat_params.chat_template_kwargs)
        params = replace(chat_params, chat_template_kwargs=arguments)
        rendered, prompts, extras = [], [], prompt_extras or {}
        for messages in conversations:
            with reported():
                stubbed, parts = self._take_media(messages)
                media = self._prompts.media(
                    parts,
                    params.mm_processor_kwargs,
                    params.media_io_kwargs,
                    extras.get("cache_salt"),
                    tok_params and tok_params.max_total_tokens,
                )
                fill = partial(self._fill, stubbed, parts, params, tok_params, extras)
                (conversation,), (prompt,) = await self._path.render(media, fill)
            rendered.append(conversation)
            prompts.append(prompt)
        return rendered, prompts

    async def render_cmpl_async(self, prompts: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        """Render completions. They have no media, but may contain a text model's marker."""
        if not self._prompts.info.resolved.has_tower:
            prompts = self._prompts.markers.escape(prompts)
        render = partial(super().render_cmpl_async, prompts, *args, **kwargs)
        with reported(), naming_bad_text(prompts):
            return await self._path.render(PromptMedia(), lambda _: render())

    def warmup_mm(self) -> None:
        """Do nothing, because the front end never processes pixels."""

    def _take_media(self, messages: list[Any]) -> tuple[list[Any], list[Part]]:
        takes_embeddings = bool(self._prompts.info.encoder.embeddings_width)
        checked = []
        for number, message in enumerate(messages):
            with translated(f"messages.{number}.content"):
                checked.append(with_listed_parts(message))
        stubbed, parts = take_media(checked, takes_embeddings, current_request().held)
        return stubbed, [*parts.values()]

    async def _fill(
        self,
        messages: list[Any],
        parts: list[Part],
        params: ChatParams,
        tok_params: TokenizeParams | None,
        extras: dict[str, Any],
        images: Layouts,
    ) -> Any:
        """Run vLLM's own rendering, with the layouts in place of the prompt's media."""

        def for_vllm(stubbed: list[Any]) -> list[Any]:
            if self._prompts.info.resolved.has_tower:
                return name_media(stubbed, [key for key, _ in images])
            return write_markers(stubbed, TEXT_MODEL_MARKER)

        async def render(stubbed: list[Any]) -> Any:
            _, prompt = await self.render_messages_async(for_vllm(stubbed), params)
            return prompt.get("prompt"), prompt.get("prompt_token_ids")

        messages = self._prompts.markers.escape(with_pages(messages, parts, images))
        extras = extras | {"multi_modal_data": images}
        # A model may have another template for requests with tools.
        template = params.chat_template, bool(params.chat_template_kwargs.get("tools"))
        with naming_bad_text(messages, params.chat_template_kwargs), naming_cut(tok_params):
            messages = for_vllm(await self._gaps.closed(messages, template, render))
            return await super().render_chat_async(
                [messages], params, tok_params, prompt_extras=extras
            )


@contextmanager
def naming_bad_text(*texts: Any) -> Iterator[None]:
    """Give a clear error for a lone surrogate. The tokenizer's own error speaks only of types."""
    try:
        yield
    except (TypeError, ValueError):
        text = json.dumps(texts, ensure_ascii=False, default=str)
        if not (half := re.search("[\ud800-\udfff]", text)):
            raise
        place = text[max(0, half.start() - 20) : half.end()]
        raise BadRequestError(f"{HALF_A_CHARACTER} (a lone surrogate ends {place!a})") from None


@contextmanager
def naming_cut(params: TokenizeParams | None) -> Iterator[None]:
    """Give a clear error if `truncate_prompt_tokens` has cut off an item's marker."""
    try:
        yield
    except MarkerError:
        if params is None or params.truncate_prompt_tokens is None:
            raise
        cause = "an image has no marker left after truncate_prompt_tokens; raise it, or drop images"
        raise BadRequestError(cause, param="truncate_prompt_tokens") from None
