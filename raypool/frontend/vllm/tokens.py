"""Handlers for the token routes, where media comes as tensors, keys or URLs beside token ids.

vLLM's generate handler builds its prompt without the renderer, and trusts a client's hashes. Its
render handler exports the pixels that the renderer saw, but the pool's renderer sees none.
"""

from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.inputs import EngineInput

from raypool.encoders.vllm.processor.spans import Place
from raypool.errors import BadRequestError
from raypool.frontend.context import current_request, reported
from raypool.frontend.path import RequestPath
from raypool.frontend.vllm.messages import take_media
from raypool.frontend.vllm.on_path import OnPath
from raypool.frontend.vllm.prompts import Prompts
from raypool.protocol.media import (
    MODALITIES,
    Cached,
    Layouts,
    Modality,
    Options,
    Part,
    PromptMedia,
    Tensors,
)
from raypool.vllm_compat import private


class PoolTokens(ServingTokens, OnPath):
    """vLLM's handler for /inference/v1/generate, extended to get its media through the pool."""

    async def build_engine_input(self, request: GenerateRequest, *_: object) -> EngineInput:
        with reported():
            self._prompts.check_tokens(request.token_ids)
            features = [*self._features(request)]
            parts = [*(part for _, part in features), *self._content_parts(request)]
            self._prompts.check_count(parts)
            places = [place for place, _ in features]
            fill = partial(self._prompts.off_loop, self._assemble, request, places)
            context = self._prompts.info.max_model_len
            media = PromptMedia(parts, self._options(request), request.cache_salt, context)
            return await self._path.render(media, fill)

    def _options(self, request: GenerateRequest) -> Mapping[Modality, Options]:
        """The options for `content_parts`.

        A request without such parts gets no options, as vLLM has not checked that they are trusted.
        """
        if not request.content_parts:
            return {}
        return self._prompts.options(request.mm_processor_kwargs, request.media_io_kwargs)

    def _features(self, request: GenerateRequest) -> Iterator[tuple[Place, Part]]:
        """Yield each feature's place and part. Tensors get a new key, not their `mm_hashes`."""
        if (features := request.features) is None:
            return
        if any(hashes for kind, hashes in features.mm_hashes.items() if kind not in MODALITIES):
            cause = "only `image`, `video` and `audio` features are supported"
            raise BadRequestError(cause, param="features")
        if any(any(refs) for refs in (features.kwargs_refs or {}).values()):
            cause = "kwargs_refs are not supported; send kwargs_data"
            raise BadRequestError(cause, param="features")
        resolved, data = self._prompts.info.resolved, features.kwargs_data or {}
        if any(map(any, data.values())) and not resolved.uses_model_processor:
            backend = resolved.config.encoder.backend
            cause = f"the {backend} backend takes no kwargs_data; send content_parts"
            raise BadRequestError(cause, param="features")
        for modality in MODALITIES:
            keys = features.mm_hashes.get(modality, [])
            ranges = features.mm_placeholders.get(modality, [])
            supplied = data.get(modality, [None] * len(keys))
            for key, tensors, at in zip(keys, supplied, ranges, strict=True):
                span = tuple(request.token_ids[at.offset : at.offset + at.length])
                source = Tensors(tensors, span, None, modality) if tensors else Cached(key)
                yield Place(at.offset, at.length, at.is_embed), Part(source, None, modality)

    def _content_parts(self, request: GenerateRequest) -> list[Part]:
        # On this route, `url` is a field of the part itself.
        given = [{_field_of(part): part.get("url"), **part} for part in request.content_parts or ()]
        takes_embeddings = bool(self._prompts.info.encoder.embeddings_width)
        _, parts = take_media([{"content": given}], takes_embeddings)
        if len(parts) != len(given) or any(part.is_document for part in parts.values()):
            cause = "content_parts may hold only images, video and audio"
            raise BadRequestError(cause, param="content_parts")
        return [*parts.values()]

    def _assemble(self, request: GenerateRequest, places: list[Place], images: Layouts) -> Any:
        spans, token_ids = self._prompts.spans, request.token_ids
        if loose := images[len(places) :]:  # as in vLLM, content parts follow the features
            start = max((place.offset + place.length for place in places), default=0)
            tail, found = spans.locate(token_ids[start:], loose, images[: len(places)])
            token_ids = token_ids[:start] + tail
            places = places + [replace(place, offset=start + place.offset) for place in found]
        prompt = spans.assemble(token_ids, images, places)
        if request.cache_salt:
            prompt["cache_salt"] = request.cache_salt
        return prompt


def _field_of(part: Mapping[str, Any]) -> str:
    return part["type"] if part.get("type") in ("video_url", "audio_url") else "image_url"


class PoolRender(ServingRender, OnPath):
    """vLLM's handler for the render routes, extended to get the tensors from the pool."""

    @classmethod
    def install(cls, handler: object, prompts: Prompts, path: RequestPath) -> None:
        super().install(handler, prompts, path)
        if prompts.info.resolved.has_tower:
            private.share_data_parser(handler, prompts.renderer.get_mm_processor().info.data_parser)

    async def render_chat_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return await self._with_tensors(
            request, super().render_chat_request(request, *args, **kwargs)
        )

    async def render_responses_request(self, request: Any) -> Any:
        return await self._with_tensors(request, super().render_responses_request(request))

    async def _with_tensors(self, request: Any, rendering: Awaitable[Any]) -> Any:
        current_request().need = "pixels" if request.mm_payload == "tensors" else "rows"
        rendered = await rendering
        if features := getattr(rendered, "features", None):  # an error response has no features
            spans = {
                modality: [rendered.token_ids[at.offset : at.offset + at.length] for at in places]
                for modality, places in features.mm_placeholders.items()
            }
            with reported():
                features.kwargs_data = await self._path.export_tensors(spans) or None
        return rendered
