"""/inference/v1/generate: token ids in, with each image as tensors, as a key or as a URL."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from vllm.entrypoints.scale_out.token_in_token_out.protocol import RenderedGenerateRequest

from raypool.errors import BadRequestError
from raypool.types import Cached, Layouts, Tensors
from raypool.vllm_ext.errors import translated
from raypool.vllm_ext.openai.calls import AnySource, HandledCall
from raypool.vllm_ext.openai.client import Forward
from raypool.vllm_ext.openai.layer import OpenAILayer
from raypool.vllm_ext.openai.messages import take_images
from raypool.vllm_ext.openai.renderer import off_loop
from raypool.vllm_ext.processor.spans import Place


class Generate(HandledCall):
    def __init__(self, layer: OpenAILayer, body: Mapping[str, Any], http: Request | None) -> None:
        super().__init__(layer, http)
        self._handler = layer.state.serving_tokens
        # Unlike its parent, this class lets a client drop the tensors and leave `mm_metadata`.
        self._request = layer.parse(RenderedGenerateRequest, body)
        layer.check_tokens(self._request.token_ids)
        features = [*self._features()]
        self._places = [place for place, _ in features]
        self.sources = [*(source for _, source in features), *self._content_parts()]
        layer.check_count(len(self.sources))

    def _features(self) -> Iterator[tuple[Place, AnySource]]:
        if (features := self._request.features) is None:
            return
        if any(hashes for modality, hashes in features.mm_hashes.items() if modality != "image"):
            raise BadRequestError("only `image` features are supported", param="features")
        if any(any(refs) for refs in (features.kwargs_refs or {}).values()):
            raise BadRequestError(
                "kwargs_refs are not supported; send kwargs_data", param="features"
            )
        keys = features.mm_hashes.get("image", [])
        supplied = (features.kwargs_data or {}).get("image", [None] * len(keys))
        if (
            any(supplied)
            and (backend := self._layer.info.resolved.config.encoder.backend) != "vllm"
        ):
            cause = f"the {backend} backend takes no kwargs_data; send content_parts"
            raise BadRequestError(cause, param="features")
        ranges = features.mm_placeholders.get("image", [])
        for key, data, at in zip(keys, supplied, ranges, strict=True):
            span = tuple(self._request.token_ids[at.offset : at.offset + at.length])
            source = Tensors(data, span) if data else Cached(key)
            yield Place(at.offset, at.length, at.is_embed), source

    def _content_parts(self) -> list[AnySource]:
        # Here vLLM puts a part's URL at its top.
        parts = [
            {"image_url": part.get("url"), **part} for part in self._request.content_parts or ()
        ]
        embeddings = bool(self._layer.info.encoder.embeddings_width)
        _, sources = take_images([{"content": parts}], embeddings)
        if len(sources) != len(parts):
            raise BadRequestError("content_parts may hold only images", param="content_parts")
        return [*sources]

    async def render(self, images: Layouts) -> None:
        await self._layer.check_model(self._request)
        with translated():
            self._rendered = await off_loop(self._layer.client.renderer, self._assemble, images)
        self._layer.admit(self._rendered, images)

    def _assemble(self, images: Layouts) -> Any:
        spans, places = self._layer.client.spans, self._places
        token_ids = self._request.token_ids
        if loose := images[len(places) :]:  # which, as in vLLM, follow the last of the features
            start = max((place.offset + place.length for place in places), default=0)
            tail, found = spans.locate(token_ids[start:], loose, len(places))
            token_ids = token_ids[:start] + tail
            places = places + [replace(place, offset=start + place.offset) for place in found]
        prompt = spans.assemble(token_ids, images, places)
        if self._request.cache_salt:
            prompt["cache_salt"] = self._request.cache_salt
        return prompt

    async def respond(self, forward: Forward) -> Any:
        return await self._resume(self._handler, "build_engine_input", "serve_tokens", forward)
