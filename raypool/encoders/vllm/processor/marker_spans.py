"""Places a backend's embeddings in a prompt, without the model's own processor."""

import json
from dataclasses import dataclass
from typing import Self

import torch
from tokenizers import AddedToken
from vllm.config import ModelConfig
from vllm.inputs import MultiModalInput
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem
from vllm.tokenizers import cached_tokenizer_from_config

from raypool.encoders.placeholders import expand_markers
from raypool.encoders.vllm.processor.layouts import MediaProcessor, unpack
from raypool.encoders.vllm.processor.spans import Place, Spans
from raypool.errors import ConfigError, RaypoolError
from raypool.media.samples import noise
from raypool.protocol.media import Layout, Layouts

TEXT_MODEL_MARKER = "<|raypool_image|>"


@dataclass(frozen=True)
class MarkerSpans(Spans):
    """The `Spans` of backends that do not use vLLM's processor. It expands the markers itself."""

    marker: list[int]
    """The token ids that stand for an image in a tokenized prompt."""
    image_token_id: int
    merge_size: int | None = None
    """For M-RoPE: the side, in patches, of the square that one embedding token covers."""

    @classmethod
    def of_text_model(cls, model: ModelConfig, image_token_id: int | None) -> Self:
        """Add a marker token to a text-only model's tokenizer, and return the spans that use it.

        Call this before the renderer copies the tokenizer. Only the front end knows the marker
        token, so it cannot clash with any template.
        """
        tokenizer = cached_tokenizer_from_config(model)
        tokenizer.add_tokens([AddedToken(TEXT_MODEL_MARKER, special=True, normalized=False)])
        if image_token_id is None:
            # Avoid EOS: embeddings hide the token from the model, but a repetition penalty would
            # still see it.
            spare = (tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.bos_token_id, 0, 1)
            image_token_id = next(t for t in spare if t not in (None, tokenizer.eos_token_id))
        return cls([tokenizer.convert_tokens_to_ids(TEXT_MODEL_MARKER)], image_token_id)

    @classmethod
    def of_vision_model(cls, model: ModelConfig, image_token_id: int | None) -> Self:
        """Learns the marker and the image token from how the model's processor treats an image."""
        _, layout = MediaProcessor(model)(noise((224, 224)))
        _, (update, *_) = unpack(layout)
        if not isinstance(update.target, list):
            raise ConfigError(f"{model.model} has no image marker, so it needs the vllm backend")
        if image_token_id is None:
            image_token_id = max(set(span := update.content.full), key=span.count)
        merge_size = model.hf_config.vision_config.spatial_merge_size if model.uses_mrope else None
        return cls(update.target, image_token_id, merge_size)

    def expand(self, token_ids: list[int], images: Layouts) -> MultiModalInput:
        layouts = [layout for _, layout in images]
        expanded, spans = expand_markers(token_ids, self.marker, layouts, self.image_token_id)
        return self.assemble(expanded, images, [Place(span.start, len(span)) for span in spans])

    def tokens(self, layout: Layout, index: int = 0) -> list[int]:
        return [*(layout.tokens or (self.image_token_id,) * layout.cost)]

    def mask(self, layout: Layout, tokens: list[int]) -> list[bool]:
        return [token == self.image_token_id for token in tokens]

    def stored_metadata(self, layout: Layout) -> str:
        return json.dumps(layout.grid and [*map(int, layout.grid)])

    def metadata(self, layout: Layout) -> MultiModalKwargsItem:
        if self.merge_size is None:
            return MultiModalKwargsItem({})
        if layout.grid is None:  # a missing grid would crash vLLM's engine core
            raise RaypoolError("the model uses M-RoPE, but the backend gave an image no grid")
        patches = torch.tensor([1, *(side * self.merge_size for side in layout.grid)])
        element = MultiModalFieldElem(patches, MultiModalBatchedField(keep_on_cpu=True))
        return MultiModalKwargsItem({"image_grid_thw": element})
