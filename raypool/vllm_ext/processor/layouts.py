"""Splits vLLM's multimodal processing in two: each image alone, then prompts without pixels.

Both halves run the model's own processor and meet in its cache interface. The first records what
the processor would cache for an image; the second offers that back as a cache hit.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
from PIL import Image
from vllm.config import ModelConfig
from vllm.exceptions import PromptUpdateMismatchError
from vllm.inputs import MultiModalInput
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.cache.base import BaseMultiModalProcessorCache
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs, TimingContext
from vllm.multimodal.processing.processor import ResolvedPromptUpdate

from raypool.errors import BadRequestError, MarkerError
from raypool.types import Key, Layout, Layouts, Modality
from raypool.vllm_ext import private
from raypool.vllm_ext.processor.spans import Spans, by_modality
from raypool.vllm_ext.processor.tensors import to_wire


class _Handover(BaseMultiModalProcessorCache):
    """A processor cache that lasts for one call. An entry is an item and its prompt updates."""

    def __init__(self, entries: dict[Key, Any]) -> None:
        super().__init__()
        self.entries = entries

    def is_cached_item(self, mm_hash: str) -> bool:
        return mm_hash in self.entries

    def get_and_update_item(self, mm_item: Any, mm_hash: str) -> Any:
        return self.entries.setdefault(mm_hash, mm_item)

    def touch_sender_cache_item(self, mm_hash: str) -> None:
        """Nothing is ever evicted."""

    def clear_cache(self) -> None:
        self.entries.clear()

    def make_stats(self, *, delta: bool = False) -> Any:
        raise NotImplementedError("the router counts hits")


def _apply(
    processor: BaseMultiModalProcessor,
    token_ids: list[int],
    media: Mapping[Modality, Sequence[Image.Image | None]],
    keys: Mapping[Modality, Sequence[Key]],
    cache: _Handover,
    settings: Mapping[str, Any] | None = None,
) -> MultiModalInput:
    inputs = ProcessorInputs(
        token_ids,
        processor.info.parse_mm_data(media),
        hf_processor_mm_kwargs=settings or {},
        cache=cache,
        mm_hashes_override=keys,
    )
    return processor.apply(inputs, TimingContext(enabled=False))


class ImageProcessor:
    def __init__(self, model: ModelConfig) -> None:
        self.processor = MULTIMODAL_REGISTRY.create_processor(model)
        marker = self.processor.dummy_inputs.get_dummy_text({"image": 1})
        self._prompt = self.processor.info.get_tokenizer().encode(marker)

    def __call__(
        self, image: Image.Image, settings: Mapping[str, Any] | None = None
    ) -> tuple[MultiModalKwargsItem, Layout]:
        """The tower's input, and the image's layout. `settings` override the pool's."""
        cache, tokens = _Handover({}), [*self._prompt]
        try:
            prompt = _apply(
                self.processor, tokens, {"image": [image]}, {"image": ["image"]}, cache, settings
            )
        except Exception as error:
            if not (settings or isinstance(error, ValueError)):
                raise
            # vLLM buries the processor's words under all its arguments.
            raise BadRequestError(str(error.__cause__ or error)) from error
        if "image" not in cache.entries:
            raise RuntimeError("this model's processor cannot treat an image apart from its prompt")
        item, updates = cache.entries["image"]
        cost = prompt["mm_placeholders"]["image"][0].get_num_embeds()
        return item, Layout(cost, pack(item, updates))


class ProcessorSpans(Spans):
    """For the `vllm` backend, whose layouts hold the processor's own prompt updates."""

    def __init__(self, processor: BaseMultiModalProcessor) -> None:
        self._processor = processor

    def expand(self, token_ids: list[int], images: Layouts) -> MultiModalInput:
        """Exactly as if the images were here."""
        cache = _Handover({key: unpack(layout) for key, layout in images})
        absent = by_modality(images, [None] * len(images))
        keys = by_modality(images, [key for key, _ in images])
        try:
            return _apply(self._processor, token_ids, absent, keys, cache)
        except PromptUpdateMismatchError as error:
            cause = f"the chat template has no marker for one of the images ({error})"
            raise MarkerError(cause, param="messages") from None

    def tokens(self, layout: Layout, index: int = 0) -> list[int]:
        _, (update, *_) = unpack(layout)
        return [*private.renumbered(self._processor, update, index).content.full]

    def mask(self, layout: Layout, tokens: list[int]) -> list[bool]:
        _, (update, *_) = unpack(layout)
        return mask_of(update, tokens)

    def metadata(self, layout: Layout) -> MultiModalKwargsItem:
        return unpack(layout)[0]

    def stored_metadata(self, layout: Layout) -> str:
        return to_wire(self.metadata(layout))


def pack(item: MultiModalKwargsItem, updates: Sequence[ResolvedPromptUpdate]) -> bytes:
    # What the language model reads of an item, such as M-RoPE's grid, stays on the CPU.
    # It is sorted, since vLLM's order is that of a set, which differs from process to process.
    metadata = MultiModalKwargsItem({k: item[k] for k in sorted(item) if item[k].field.keep_on_cpu})
    return cloudpickle.dumps((metadata, updates))


def unpack(layout: Layout) -> tuple[MultiModalKwargsItem, Sequence[ResolvedPromptUpdate]]:
    return pickle.loads(layout.expansion or b"")


def mask_of(update: ResolvedPromptUpdate, tokens: list[int]) -> list[bool]:
    if update.content.is_embed is None:
        # Most dense spans are one token repeated, which shows up a wrong offset.
        own = set(update.content.full)
        return [len(own) > 1 or token in own for token in tokens]
    mask = update.content.is_embed(tokens).tolist()
    return mask if len(mask) == len(tokens) else [False] * len(tokens)
