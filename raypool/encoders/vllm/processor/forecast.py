"""Predicts how large an image's tensors and embeddings will be, from its size alone.

The model's own processor runs on a tensor that has the image's size and no data.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import ModelConfig

from raypool.encoders.vllm.processor.images import takes_tensors
from raypool.encoders.vllm.processor.layouts import MediaProcessor
from raypool.encoders.vllm.processor.tensors import size_of

_REMEMBERED_SIZES = 4096
_MAX_CHANNELS = 4


class Forecast(NamedTuple):
    """Lower bounds on an image's embedding tokens and its tensors' bytes. 0 means unknown."""

    cost: int = 0
    tensor_bytes: int = 0


class Forecaster:
    """Predicts an image's cost and the bytes of its tensors from its width and height.

    It shares the model's tokenizer, so use it on the thread that expands spans.
    """

    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._of_size = lru_cache(_REMEMBERED_SIZES)(self._process_blank)

    def __call__(self, size: tuple[int, int]) -> Forecast:
        """The forecast under the pool's processor settings, not under a request's own."""
        # The processor would mistake a side of a few pixels for the channel dimension.
        if min(size) <= _MAX_CHANNELS:
            return Forecast()
        # A header does not always say whether the image will be turned upright.
        return Forecast(*map(min, self._of_size(*size), self._of_size(*size[::-1])))

    @cached_property
    def _processor(self) -> MediaProcessor | None:
        processor = MediaProcessor(self._model)
        return processor if takes_tensors(processor, {}) else None

    def _process_blank(self, width: int, height: int) -> Forecast:
        if self._processor is None:
            return Forecast()
        blank = torch.empty(3, height, width, dtype=torch.uint8, device="meta")
        try:
            with _BlankOnTheHost():
                item, layout = self._processor(blank)
        # Either the processor needs real data, or the real image will raise this error again.
        except Exception:
            return Forecast()
        return Forecast(layout.cost, size_of(item))


class _BlankOnTheHost(TorchFunctionMode):
    """Makes `.cpu()` of a meta tensor return zeros, as vLLM calls it on the processor's output."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.cpu and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).expand(args[0].shape)
        return func(*args, **kwargs or {})
