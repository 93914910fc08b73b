"""Predicts how large an image's tensors and embeddings will be, from its size alone.

A dry run gives the model's own processor a tensor that has the image's size and no data. That takes
milliseconds, and a request may have a thousand sizes. So transformers' formula for an image's
tokens is used instead, wherever it agrees with a few dry runs.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import ModelConfig

from raypool.encoders.vllm.processor.images import takes_tensors
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.tensors import size_of
from raypool.protocol.media import Forecast, Modality
from raypool.vllm_compat import private

Size = tuple[int, int]

_REMEMBERED_SIZES = 4096
_MAX_CHANNELS = 4
_PROBES = (20, 30), (171, 150), (900, 200), (333, 901), (1920, 1080), (9000, 7000)
"""Sizes that meet a processor's lower and upper bounds, and its different ways to tile."""
_OVERHEAD_BYTES = 256
"""What an item may hold besides its pixels, such as its grid."""


class Forecaster:
    """Gives lower bounds on what an image of some width and height becomes. 0 means unknown.

    The bounds hold under the pool's processor settings, not under a request's own. It shares the
    model's tokenizer, so use it on the thread that expands spans.
    """

    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._dry_run = lru_cache(_REMEMBERED_SIZES)(self._process_blank)

    def cost(self, size: Size) -> int:
        """The image's embedding tokens."""
        if self._trusts_formula:
            return min(self._formula(_orientations(size)), default=0)
        return min((self._dry_run(each).cost for each in _orientations(size)), default=0)

    def tensor_bytes(self, size: Size) -> int:
        """The size of the processor's output for the image."""
        if self._bytes_per_token:
            return self._bytes_per_token * self.cost(size)
        return min((self._dry_run(each).tensor_bytes for each in _orientations(size)), default=0)

    @cached_property
    def _trusts_formula(self) -> bool:
        costs = [self._dry_run(size).cost for size in _PROBES]
        return all(costs) and costs == self._formula(_PROBES)

    @cached_property
    def _bytes_per_token(self) -> int | None:
        """`None` unless the tensors grow in step with the tokens. LLaVA-NeXT's, for one, do not."""
        if not self._trusts_formula:
            return None
        runs = [*map(self._dry_run, _PROBES)]
        each = min(run.tensor_bytes // run.cost for run in runs)
        in_step = all(run.tensor_bytes - each * run.cost <= _OVERHEAD_BYTES for run in runs)
        return each if in_step else None

    @cached_property
    def _processor(self) -> MediaProcessor | None:
        processor = MediaProcessor(self._model)
        return processor if takes_tensors(processor, {}) else None

    @cached_property
    def _hf_processor(self) -> Any:
        return self._processor and self._processor.processor.info.get_hf_processor()

    def _formula(self, sizes: Sequence[Size]) -> list[int]:
        try:
            return private.image_tokens(self._hf_processor, sizes)
        # Either the processor has no formula, or the real image will raise this error again.
        except Exception:
            return []

    def _process_blank(self, size: Size) -> Forecast:
        if self._processor is None:
            return Forecast()
        blank = torch.empty(3, *size[::-1], dtype=torch.uint8, device="meta")
        return dry_run(self._processor, blank, {}, "image")


def dry_run(
    processor: MediaProcessor, blank: Any, settings: Mapping[str, Any], modality: Modality
) -> Forecast:
    """Measure the processor's output for a stand-in that has an item's size."""
    try:
        with _BlankOnTheHost():
            item, layout = processor(blank, settings, modality)
    # Either the processor needs real data, or the real item will raise this error again.
    except Exception:
        return Forecast()
    return Forecast(layout.cost, size_of(item))


def _orientations(size: Size) -> list[Size]:
    """The sizes to try, as a header does not always say whether the image will be turned."""
    width, height = size
    # The processor would mistake a side of a few pixels for the channel dimension.
    return [(width, height), (height, width)] if min(size) > _MAX_CHANNELS else []


class _BlankOnTheHost(TorchFunctionMode):
    """Makes `.cpu()` of a meta tensor return zeros, as vLLM calls it on the processor's output."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.cpu and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).expand(args[0].shape)
        return func(*args, **kwargs or {})
