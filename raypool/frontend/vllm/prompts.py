"""The model's tokenizer and processor in a front end, and the checks that every prompt passes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any, TypeVar

from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_cls
from vllm.multimodal.media.connector import merge_media_io_kwargs
from vllm.multimodal.utils import get_load_audio_from_video
from vllm.renderers import renderer_from_config
from vllm.v1.engine.input_processor import InputProcessor

from raypool.encoders.placeholders import find_empty_span
from raypool.encoders.vllm.processor.forecast import Forecaster, Size
from raypool.encoders.vllm.processor.frames import check_times
from raypool.encoders.vllm.processor.layouts import ProcessorSpans
from raypool.encoders.vllm.processor.marker_spans import TEXT_MODEL_MARKER, MarkerSpans
from raypool.encoders.vllm.processor.spans import Spans, check_span_ends, ranges_of
from raypool.errors import BadRequestError, UnsupportedError, about_item
from raypool.frontend.markers import Markers
from raypool.media.decode import Decoding
from raypool.protocol.engine import EngineInfo, Generation
from raypool.protocol.media import MODALITIES, Key, Layout, Modality, Options, Part, PromptMedia
from raypool.protocol.pool import PoolInfo
from raypool.vllm_compat import private
from raypool.vllm_compat.errors import translated
from raypool.vllm_compat.options import AUDIO_FILE_SIZE
from raypool.vllm_compat.support import AUDIO_IN_VIDEO

T = TypeVar("T")
_NUMBERED_MARKERS = 64
_PLURALS = {"image": "images", "video": "videos", "audio": "audio clips"}


class Prompts:
    """Holds the model's tokenizer and processor, and checks prompts against the pool's limits."""

    def __init__(self, vllm_config: VllmConfig, info: PoolInfo) -> None:
        """Blocks while the tokenizer and the processor load."""
        self.vllm_config, self.model_config, self.info = vllm_config, vllm_config.model_config, info
        has_tower, spans = info.resolved.has_tower, None
        if not info.resolved.uses_model_processor:
            learn = MarkerSpans.of_vision_model if has_tower else MarkerSpans.of_text_model
            spans = learn(self.model_config, info.encoder.image_token_id)
        self.renderer = renderer_from_config(vllm_config)
        self.spans: Spans = spans or ProcessorSpans(self.renderer.get_mm_processor())
        self.markers = Markers(self._marker_strings() if has_tower else [TEXT_MODEL_MARKER])
        self.input_processor = InputProcessor(vllm_config, self.renderer)
        self._placeholders = self._placeholder_tokens() if has_tower else ((), ())
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="spans")
        self._forecaster = Forecaster(self.model_config)

    async def off_loop(self, work: Callable[..., T], *args: Any) -> T:
        """Run `work` on the only thread that may use `spans`."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)

    async def forecast(self, measure: Callable[[Forecaster, Size], int], size: Size) -> int:
        """One of `Forecaster`'s lower bounds for an image of this size, or 0 if it is unknown."""
        resolved = self.info.resolved
        if not resolved.uses_model_processor or prod(size) > resolved.config.media.max_image_pixels:
            return 0
        return await self.off_loop(measure, self._forecaster, size)

    def media(
        self,
        parts: Collection[Part],
        processor: Mapping[str, Any] | None,
        io: Mapping[str, Any] | None,
        cache_salt: str | None,
        max_tokens: int | None,
    ) -> PromptMedia:
        """One prompt's items, with the request's options. Raises if the prompt has too many."""
        self.check_count(parts)
        has_images = any(part.modality == "image" for part in parts)
        max_images = self.info.max_items("image") if has_images else None
        options = self.options(processor, io)
        return PromptMedia([*parts], options, cache_salt, max_tokens, max_images)

    def options(
        self, processor: Mapping[str, Any] | None, io: Mapping[str, Any] | None
    ) -> dict[Modality, Options]:
        """A request's `mm_processor_kwargs` and `media_io_kwargs`, minus the pool's own values."""
        config = self.info.resolved.config
        own = {k: v for k, v in (processor or {}).items() if (k, v) not in config.processor.items()}
        if own and not self.info.resolved.uses_model_processor:
            cause = f"the {config.encoder.backend} backend takes no mm_processor_kwargs per request"
            raise BadRequestError(cause, param="mm_processor_kwargs")
        if "video" in self.info.resolved.max_items and get_load_audio_from_video(own):
            raise BadRequestError(AUDIO_IN_VIDEO, param="mm_processor_kwargs")
        return {m: Options(own, self._decoding(m, (io or {}).get(m))) for m in MODALITIES}

    def _decoding(self, modality: Modality, asked: Any) -> dict[str, Any]:
        if not asked:
            return {}
        pools = self.info.resolved.config.engine.media_io(modality)
        if modality == "audio" and "max_filesize_mb" in asked:
            raise BadRequestError(AUDIO_FILE_SIZE, param="media_io_kwargs")
        if modality != "image":  # vLLM has rules of its own, such as that fps replaces num_frames
            merged = merge_media_io_kwargs({modality: pools}, {modality: asked})[modality]
            return {} if merged == pools else merged
        usual, wanted = Decoding.of(pools), Decoding.of(pools, asked)
        return {name: value for name, value in wanted if value != getattr(usual, name)}

    def check_served(self, parts: Iterable[Part]) -> None:
        for modality in {part.modality for part in parts} - self.info.resolved.max_items.keys():
            raise BadRequestError(
                f"this pool takes no {modality}, only {' and '.join(self.info.resolved.max_items)} "
                "(by its model, its encoder backend, or limit_mm_per_prompt)"
            )

    def check_count(self, parts: Collection[Part]) -> None:
        self.check_served(parts)
        for modality, count in Counter(part.modality for part in parts).items():
            if count > (limit := self.info.max_items(modality)):
                raise BadRequestError(
                    f"{count} {_PLURALS[modality]}, but one prompt may have at most {limit} "
                    "(the model's limit, or limit_mm_per_prompt)"
                )

    def check_tokens(self, token_ids: list[int]) -> None:
        with translated():
            self.renderer.validate_token_ids(token_ids)

    def require_engine(self) -> EngineInfo:
        if self.info.engine is None:
            raise UnsupportedError("this pool cannot generate, as engine.replicas is 0")
        return self.info.engine

    def admit(self, generation: Generation, layouts: Mapping[Key, Layout]) -> None:
        """Refuse a prompt unless an engine can run it."""
        token_ids = generation.prompt["prompt_token_ids"]
        budget = self.require_engine().encoder_budget
        with translated():
            private.check_prompt_length(self.input_processor, len(token_ids))
        # The engine checks token ids too, but it treats a text model as a vision model, which may
        # have ids beyond its embedding table. Such an id would crash a text model's engine.
        self.check_tokens(token_ids)
        self._check_spans_are_filled(generation.prompt)
        check_times(generation.prompt.get("mm_kwargs", {}).get("video", ()), self.model_config)
        check_span_ends(generation.prompt, self.model_config)
        for index, key in enumerate(generation.keys):
            if (cost := layouts[key].cost) > budget:  # vLLM's scheduler would never admit it
                cause = (
                    f"its {cost} embedding tokens exceed the engine's encoder budget of {budget}"
                )
                cause += ", which engine.region_size bounds too"
                modalities = [layouts[each].modality for each in generation.keys]
                raise about_item(index, BadRequestError(cause), modalities)

    def _check_spans_are_filled(self, prompt: Any) -> None:
        """Refuse a span without media. The model would see nothing there, yet answer fluently."""
        filled = ((at.offset, at.length) for at in ranges_of(prompt))
        offset = find_empty_span(prompt["prompt_token_ids"], filled, *self._placeholders)
        if offset is not None:
            raise BadRequestError(
                f"the prompt has the tokens of an image or a clip at offset {offset}, but none "
                "came with them; send `features` or `content_parts` with the token ids",
                param="token_ids",
            )

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self.renderer.shutdown()

    def _placeholder_tokens(self) -> tuple[set[int], set[tuple[int, int]]]:
        """The tokens that take embeddings, and the pairs of tokens that stand around them."""
        whole = self.model_config.hf_config
        config = getattr(whole, "thinker_config", whole)  # where an omni model keeps them
        names = (f"{each}_token_{ending}" for each in MODALITIES for ending in ("id", "index"))
        tokens = {token for name in names if type(token := getattr(config, name, None)) is int}
        model, tokenizer = get_model_cls(self.model_config), self.renderer.get_tokenizer()
        frames = set()
        for modality in self.info.resolved.max_items:
            marker = model.get_placeholder_str(modality, 1) or ""
            ids = tokenizer.encode(marker, add_special_tokens=False)
            frames |= {(ids[n - 1], ids[n + 1]) for n in range(1, len(ids) - 1) if ids[n] in tokens}
        return tokens, frames

    def _marker_strings(self) -> set[str]:
        """The model's placeholder, and each special token within it."""
        model = get_model_cls(self.model_config)
        # A few families number their placeholders.
        served, numbers = self.info.resolved.max_items, range(1, _NUMBERED_MARKERS + 1)
        whole = {model.get_placeholder_str(each, n) for each in served for n in numbers}
        dummy = self.renderer.get_mm_processor().dummy_inputs
        whole.update(dummy.get_dummy_text({each: 1}) for each in served)
        placeholders = {text.strip() for text in whole if text}
        special = filter(str.strip, self.renderer.get_tokenizer().get_added_vocab())
        return placeholders | {token for token in special if any(token in p for p in placeholders)}
