"""Checks tensors that a client supplies, as a wrong shape can crash a graph or an engine."""

from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import torch
from vllm.multimodal.inputs import (
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    MultiModalSharedField,
)
from vllm.multimodal.processing import PromptUpdateDetails
from vllm.utils.jsontree import json_iter_leaves

from raypool.encoders.vllm.processor.layouts import MediaProcessor, mask_of, pack, unpack
from raypool.encoders.vllm.processor.samples import decoded_samples
from raypool.encoders.vllm.processor.tensors import from_wire
from raypool.errors import BadRequestError, describe
from raypool.protocol.media import Layout, Modality, Tensors
from raypool.vllm_compat import private

_SLACK = 4


class SuppliedTensors:
    """Checks a client's tensors of one modality against what the processor makes of samples."""

    def __init__(self, processor: MediaProcessor, modality: Modality = "image") -> None:
        self._processor, self._modality = processor.processor, modality
        self._grid = f"{modality}_grid_thw"
        processed = (processor(each, None, modality) for each in decoded_samples(modality))
        self._samples, layouts = zip(*processed, strict=True)
        self._cost, (_, self._updates) = layouts[0].cost, unpack(layouts[0])
        sizes = [*map(_size, self._samples)]
        self._largest = max(sizes)
        self._per_row = max(size / layout.cost for size, layout in zip(sizes, layouts, strict=True))

    def __call__(self, tensors: Tensors) -> tuple[MultiModalKwargsItem, Layout]:
        """Check the tensors. Returns the tower's input, and the layout that their span claims."""
        given, names = from_wire(tensors.data), sorted(self._samples[0])
        if sorted(map(str, given)) != names:
            raise BadRequestError(f"expected the tensors {names}, got {[*given]!r:.200}")
        item = MultiModalKwargsItem({name: self._field(name, given[name].data) for name in names})
        try:
            self._check_together(item, [*tensors.span])
        except Exception as error:
            raise BadRequestError(f"the tensors contradict each other: {describe(error)}") from None

        layout = self.layout(item, [*tensors.span])
        # The router batches by token count, so large tensors must not hide behind a short span.
        if _size(item) > max(self._largest, _SLACK * self._per_row * layout.cost):
            raise BadRequestError(f"its tensors are too large for a span of {layout.cost} rows")
        return item, replace(layout, claimed=True)

    def _check_together(self, item: MultiModalKwargsItem, span: list[int]) -> None:
        processor, items = self._processor, MultiModalKwargsItems({self._modality: [item]})
        (_,) = processor.build_mm_kwargs_from_processed_tensors(items.get_data())[self._modality]
        if self._modality != "image" and span != self._expected_span(items, len(span)):
            raise ValueError("they do not render to this span")

    def _expected_span(self, items: MultiModalKwargsItems, length: int) -> list[int]:
        """The span that these tensors render to.

        If the tensors do not tell, this is a sample's span, stretched to `length`. The encoder then
        checks the number of embeddings, as it does for an image.
        """
        if self._tensors_give_span:
            return private.span_of(self._processor, self._modality, items)
        own = [*self._updates[0].content.full]
        first = mask_of(self._updates[0], own).index(True)
        count = length - (len(own) - self._cost)
        return [*own[:first], *[own[first]] * count, *own[first + self._cost :]]

    @cached_property
    def _tensors_give_span(self) -> bool:
        """False for Gemma 4's audio, whose span vLLM computes from the waveform."""
        if self._modality != "audio":
            return True
        sample = MultiModalKwargsItems({"audio": self._samples[:1]})
        try:
            private.span_of(self._processor, "audio", sample)
        except ValueError:
            return False
        return True

    def layout(self, item: MultiModalKwargsItem, span: list[int]) -> Layout:
        if not (cost := sum(mask_of(self._updates[0], span))):
            raise BadRequestError(f"its span holds no {self._modality} token")
        if self._grid in item:
            self._check_grid(item[self._grid].data.tolist(), cost)
        content = PromptUpdateDetails(span, self._updates[0].content.is_embed)
        updates = [update.with_content(content) for update in self._updates]
        return Layout(cost, pack(item, updates), modality=self._modality)

    def _field(self, name: str, data: Any) -> MultiModalFieldElem:
        """Check one of the client's tensors, and wrap it in the processor's own batching rule."""
        own = self._samples[0][name]
        if isinstance(own.field, MultiModalSharedField):
            return own
        if not isinstance(own.data, torch.Tensor):
            return replace(own, data=data)
        if not isinstance(data, torch.Tensor):
            raise BadRequestError(f"{name} is not a tensor")
        # A dimension is fixed if all samples agree on it, except the first, which often counts the
        # item's tiles.
        sizes = zip(*(sample[name].data.shape for sample in self._samples), strict=True)
        shape = [s[0] if len(set(s)) == 1 and axis else "n" for axis, s in enumerate(sizes)]
        fits = data.ndim == len(shape) and all(
            size > 0 and wanted in ("n", size)
            for wanted, size in zip(shape, data.shape, strict=True)
        )
        both_float = data.is_floating_point() and own.data.is_floating_point()
        if not fits or not (both_float or data.dtype == own.data.dtype):
            expected = f"{own.data.dtype}[{', '.join(map(str, shape))}]"
            raise BadRequestError(f"{name}: expected {expected}, got {data.dtype}{[*data.shape]}")
        data = data.to(own.data.dtype)  # a render server on CPU works in float32
        if not data.isfinite().all():
            raise BadRequestError(f"{name} is not finite")
        return replace(own, data=data)

    def _check_grid(self, grid: list[int], cost: int) -> None:
        """Raise unless the grid is valid and fits `cost`. The engine also reads it, for M-RoPE."""
        own = self._samples[0][self._grid].data.tolist()
        vision = getattr(self._processor.info.get_hf_config(), "vision_config", None)
        side = getattr(vision, "spatial_merge_size", 1)
        has_frames = len(grid) == 3 and (
            grid[0] == own[0] or (self._modality == "video" and grid[0] > 0)
        )
        if not has_frames or any(n < 1 or n % side for n in grid[1:]):
            raise BadRequestError(
                f"{self._grid} is {grid}, which is no grid of one {self._modality}"
            )
        is_dense = prod(own) == self._cost * side**2  # some add tokens between grid lines
        if is_dense and (rows := prod(grid) // side**2) != cost:
            raise BadRequestError(
                f"it has {rows} embedding tokens, but its span has places for {cost}"
            )


def _size(item: MultiModalKwargsItem) -> int:
    leaves = json_iter_leaves([element.data for element in item.values()])
    return sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))
