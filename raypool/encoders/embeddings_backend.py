"""The `embeddings` backend."""

from collections.abc import Sequence
from typing import Any

import torch

from raypool.config import Config
from raypool.device.graph_runner import default_device
from raypool.encoders.base import EncoderBackend, Preprocessed
from raypool.encoders.projector import load_projector
from raypool.errors import BadRequestError
from raypool.media.decode import Media
from raypool.media.embeddings import load_embeddings
from raypool.media.rows import dtype_name
from raypool.vllm_compat.names import Flag


class EmbeddingsBackend(EncoderBackend):
    """A backend without a tower: clients send embeddings, which may go through a projector."""

    embeddings_width: int

    def __init__(self, model_id: str, *, width: int, dtype: str, projector: str | None = None):
        super().__init__(model_id)
        self._dtype = getattr(torch, dtype)
        self._projector = load_projector(projector) if projector else None
        self.embeddings_width = self._projector[0].in_features if self._projector else width
        self.width = self._projector[-1].out_features if self._projector else width

    @classmethod
    def arguments_from_pool(cls, config: Config, width: int) -> dict[str, Any]:
        return {"dtype": config.engine.args[Flag.DTYPE], "width": width}

    def preprocess(self, media: Media) -> Preprocessed:
        rows = load_embeddings(media.data, self.embeddings_width).to(self._dtype)
        if bad := int(rows.numel() - rows.isfinite().sum()):
            raise BadRequestError(
                f"expected values that are finite in {dtype_name(self._dtype)}, "
                f"got {bad} NaN or infinite"
            )
        return Preprocessed(rows, len(rows))

    def build(self, model_id: str) -> None:
        if self._projector:
            self._projector.to(default_device(), self._dtype)

    def forward_batch(
        self, items: Sequence[torch.Tensor], target_bucket: int | None
    ) -> Sequence[torch.Tensor]:
        if not self._projector:
            return items
        rows = self._projector(torch.cat([*items]).to(default_device()))
        return rows.split([len(item) for item in items])
