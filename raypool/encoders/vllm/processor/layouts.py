"""Splits vLLM's multimodal processing in two: each item alone, then prompts without pixels.

Both halves run the model's own processor, and exchange data through its cache interface.
`MediaProcessor` records what the processor would cache for an item. `ProcessorSpans` gives that
record back to the processor as a cache hit.
"""

import copy
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image
from vllm.config import ModelConfig
from vllm.exceptions import PromptUpdateMismatchError, VLLMValidationError
from vllm.inputs import MultiModalInput
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.cache.base import BaseMultiModalProcessorCache
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs, TimingContext
from vllm.multimodal.processing.processor import ResolvedPromptUpdate
from vllm.tokenizers import cached_tokenizer_from_config

from raypool.encoders.pickling import dumps
from raypool.encoders.vllm.processor.spans import Spans, by_modality
from raypool.encoders.vllm.processor.tensors import from_wire, to_wire
from raypool.errors import BadRequestError, MarkerError
from raypool.protocol.media import MODALITIES, Key, Layout, Layouts, Modality
from raypool.vllm_compat import private
from raypool.vllm_compat.support import crowd_size

_FILLER_SIZE = 64, 64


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
    media: Mapping[Modality, Sequence[Any]],
    keys: Mapping[Modality, Sequence[Key]],
    cache: _Handover,
    settings: Mapping[str, Any] | None = None,
) -> MultiModalInput:
    # vLLM would process a crowd of images without its cache. A pool's keys keep crowds apart.
    if crowd_size(processor.info.ctx.model_config):
        private.always_use_cache(processor)
    inputs = ProcessorInputs(
        token_ids,
        processor.info.parse_mm_data(media),
        hf_processor_mm_kwargs=settings or {},
        cache=cache,
        mm_hashes_override=keys,
    )
    return processor.apply(inputs, TimingContext(enabled=False))


class MediaProcessor:
    """Runs vLLM's processor for the model on one decoded item, apart from any prompt."""

    def __init__(self, model: ModelConfig, has_own_tokenizer: bool = False) -> None:
        """Set `has_own_tokenizer` for use on a second thread, as threads must not share one."""
        tokenizer = cached_tokenizer_from_config(model)
        tokenizer = copy.deepcopy(tokenizer) if has_own_tokenizer else tokenizer
        self.processor = MULTIMODAL_REGISTRY.create_processor(model, tokenizer=tokenizer)
        self.modalities = [m for m in MODALITIES if self.processor.info.allowed_mm_limits.get(m)]
        marker = self.processor.dummy_inputs.get_dummy_text
        self._prompts = {
            (modality, count): tokenizer.encode(marker({modality: count}))
            for modality in self.modalities
            for count in {1, crowd_size(model) or 1}
        }

    def __call__(
        self,
        decoded: Any,
        settings: Mapping[str, Any] | None = None,
        modality: Modality = "image",
        among: int = 1,
    ) -> tuple[MultiModalKwargsItem, Layout]:
        """Return the tower's input and the item's layout. `settings` override the pool's.

        With `among`, blank images fill the prompt up to that many.
        """
        cache, tokens = _Handover({}), [*self._prompts[modality, among]]
        items = {"it": decoded} | {str(n): Image.new("RGB", _FILLER_SIZE) for n in range(1, among)}
        media, keys = {modality: [*items.values()]}, {modality: [*items]}
        try:
            prompt = _apply(self.processor, tokens, media, keys, cache, settings)
        except Exception as error:
            if not (settings or isinstance(error, ValueError | VLLMValidationError)):
                raise
            # vLLM's message buries the processor's own error under a dump of all its arguments.
            raise BadRequestError(str(error.__cause__ or error)) from error
        if "it" not in cache.entries:
            raise RuntimeError("this model's processor cannot treat an item apart from its prompt")
        item, updates = cache.entries["it"]
        cost = prompt["mm_placeholders"][modality][0].get_num_embeds()
        return item, Layout(cost, pack(item, updates), modality=modality)


class ProcessorSpans(Spans):
    """The `Spans` of the `vllm` backend, whose layouts hold the processor's own prompt updates."""

    def __init__(self, processor: BaseMultiModalProcessor) -> None:
        self._processor = processor

    def expand(self, token_ids: list[int], images: Layouts) -> MultiModalInput:
        """Expand the markers exactly as the processor would if it had the media itself."""
        cache = _Handover({key: unpack(layout) for key, layout in images})
        absent = by_modality(images, [None] * len(images))
        keys = by_modality(images, [key for key, _ in images])
        try:
            return _apply(self._processor, token_ids, absent, keys, cache)
        except PromptUpdateMismatchError as error:
            cause = f"the chat template has no marker for one of the images or clips ({error})"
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
        tag = "" if layout.modality == "image" else f"{layout.modality}:"
        return tag + to_wire(self.metadata(layout))


def from_stored(metadata: str) -> tuple[Modality, MultiModalKwargsItem]:
    """Undoes `stored_metadata`."""
    tag, _, wire = metadata.rpartition(":")
    return next((each for each in MODALITIES if each == tag), "image"), from_wire(wire)


def pack(item: MultiModalKwargsItem, updates: Sequence[ResolvedPromptUpdate]) -> bytes:
    # Fields that the language model reads, such as M-RoPE's grid, are those kept on the CPU. They
    # are sorted, as vLLM's order is that of a set, which differs from process to process.
    metadata = MultiModalKwargsItem({k: item[k] for k in sorted(item) if item[k].field.keep_on_cpu})
    return dumps((metadata, updates))


def unpack(layout: Layout) -> tuple[MultiModalKwargsItem, Sequence[ResolvedPromptUpdate]]:
    return pickle.loads(layout.expansion or b"")


def mask_of(update: ResolvedPromptUpdate, tokens: list[int]) -> list[bool]:
    if update.content.is_embed is None:
        # Most dense spans repeat one token. In those, any other token reveals a wrong offset.
        own = set(update.content.full)
        return [len(own) > 1 or token in own for token in tokens]
    mask = update.content.is_embed(tokens).tolist()
    return mask if len(mask) == len(tokens) else [False] * len(tokens)
