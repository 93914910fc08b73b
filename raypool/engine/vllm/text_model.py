"""Lets a text-only model take embeddings of media.

The model is subclassed, not wrapped, so it keeps its weights' names and the interfaces that it
declares to vLLM.
"""

import types
from collections.abc import Mapping, Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
)

from raypool.vllm_compat import private

_MAX_ROWS = 16384
"""The most embedding tokens that one image may have. This sizes the engine's encoder cache."""


def class_overrides(model: ModelConfig) -> dict[str, str]:
    """The `model_class_overrides` under which every one of vLLM's processes finds the subclass."""
    base, architecture = model.registry.resolve_model_cls(model.architectures, model_config=model)
    return {architecture: f"{__name__}:{base.__module__}.{base.__name__}"}


class _Info(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: object) -> Mapping[str, int]:
        return {"image": min(seq_len, _MAX_ROWS)}


class _NoDummyInputs(BaseDummyInputsBuilder):
    def get_dummy_text(self, *_: object) -> str:
        return ""

    def get_dummy_mm_data(self, *_: object) -> Mapping[str, Any]:
        return {}


class _NoProcessor(private.WithoutFieldsOrUpdates, BaseMultiModalProcessor):
    """An unused processor, which vLLM requires. Prompts reach the engine already expanded."""


class _TakesRows(torch.nn.Module):
    def get_language_model(self) -> torch.nn.Module:
        return self

    def embed_input_ids(
        self,
        input_ids: torch.Tensor,
        multimodal_embeddings: Sequence[torch.Tensor] | None = None,
        *,
        is_multimodal: torch.Tensor | None = None,
    ) -> torch.Tensor:
        embeddings = super().embed_input_ids(input_ids)
        if multimodal_embeddings is None or not len(multimodal_embeddings):
            return embeddings
        return private.merge_rows(embeddings, multimodal_embeddings, is_multimodal)


@cache
def __getattr__(name: str) -> type:
    """Resolve the attribute `a.b.Model` to a subclass of `a.b.Model` that takes embeddings."""
    if "." not in name:
        raise AttributeError(name)
    base = resolve_name(name)
    subclass: Any = types.new_class(base.__name__, (_TakesRows, base, SupportsMultiModal))
    subclass.__init__ = base.__init__  # vLLM reads its signature
    register = MULTIMODAL_REGISTRY.register_processor
    return register(_NoProcessor, info=_Info, dummy_inputs=_NoDummyInputs)(subclass)
