"""Puts the rows of a backend other than `vllm` into a prompt."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from tokenizers import AddedToken
from vllm.config import ModelConfig
from vllm.inputs import MultiModalInput, mm_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.tokenizers import cached_tokenizer_from_config

from raypool.core.placeholders import Span, expand_markers
from raypool.engine.layouts import ImageProcessor
from raypool.errors import ConfigError, RaypoolError
from raypool.media.samples import noise
from raypool.types import Key, Layout

TEXT_MODEL_MARKER = "<|raypool_image|>"


@dataclass(frozen=True)
class Slots:
    marker: list[int]
    """What stands for an image once the prompt is tokenized."""
    image_token_id: int
    merge_size: int | None = None
    """For M-RoPE: patches per side of one row."""

    @classmethod
    def of_text_model(cls, model: ModelConfig, image_token_id: int | None) -> Self:
        """Call it before the renderer copies the tokenizer.

        The marker is a token that only the front end knows, so it can clash with no template.
        """
        tokenizer = cached_tokenizer_from_config(model)
        tokenizer.add_tokens([AddedToken(TEXT_MODEL_MARKER, special=True, normalized=False)])
        if image_token_id is None:
            # Rows hide the token from the model, but a repetition penalty would still see an EOS.
            spare = (tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.bos_token_id, 0, 1)
            image_token_id = next(t for t in spare if t not in (None, tokenizer.eos_token_id))
        return cls([tokenizer.convert_tokens_to_ids(TEXT_MODEL_MARKER)], image_token_id)

    @classmethod
    def of_vision_model(cls, model: ModelConfig, image_token_id: int | None) -> Self:
        """Learns the marker and the image token from how the model's processor treats an image."""
        _, layout = ImageProcessor(model)(noise((224, 224)))
        _, (update, *_) = pickle.loads(layout.expansion or b"")
        if not isinstance(update.target, list):
            raise ConfigError(f"{model.model} has no image marker, so it needs the vllm backend")
        if image_token_id is None:
            image_token_id = max(set(span := update.content.full), key=span.count)
        merge_size = model.hf_config.vision_config.spatial_merge_size if model.uses_mrope else None
        return cls(update.target, image_token_id, merge_size)

    def expand(self, token_ids: list[int], images: Sequence[tuple[Key, Layout]]) -> MultiModalInput:
        layouts = [layout for _, layout in images]
        expanded, spans = expand_markers(token_ids, self.marker, layouts, self.image_token_id)
        return mm_input(
            expanded,
            MultiModalKwargsItems({"image": [self._metadata(layout) for layout in layouts]}),
            {"image": [key for key, _ in images]},
            {"image": [_placeholder(span) for span in spans]},
        )

    def _metadata(self, layout: Layout) -> MultiModalKwargsItem:
        if self.merge_size is None:
            return MultiModalKwargsItem({})
        if layout.grid is None:  # without it, vLLM's core would die
            raise RaypoolError("the model uses M-RoPE, but the backend gave an image no grid")
        patches = torch.tensor([1, *(side * self.merge_size for side in layout.grid)])
        element = MultiModalFieldElem(patches, MultiModalBatchedField(keep_on_cpu=True))
        return MultiModalKwargsItem({"image_grid_thw": element})


def _placeholder(span: Span) -> PlaceholderRange:
    mask = None if all(span.takes_row) else torch.tensor(span.takes_row)
    return PlaceholderRange(span.offset, len(span.takes_row), mask)
