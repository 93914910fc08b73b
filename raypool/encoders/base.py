"""The contract between raypool and a vision encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raypool.media.decode import Media
from raypool.types import GraphStatus, Layout

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Preprocessed:
    item: Any
    """What `forward_batch` receives for this image. It must pickle."""
    cost: int
    """How many rows `forward_batch` returns for it."""
    expansion: bytes | None = None
    """How the image's marker expands. By default, into `cost` dense rows."""

    @property
    def layout(self) -> Layout:
        return Layout(self.cost, self.expansion)


class EncoderBackend(ABC):
    """Constructed in every preprocessor and every encoder. Attributes are read after `build`."""

    buckets: Sequence[int] = ()
    """The ladder: the batch costs that there is a graph for."""
    max_batch_cost: int | None = None
    """The budget of one batch. By default, the top rung."""
    max_batch_items: int | None = None
    width: int | None = None
    """Of a row. By default it is measured on a generated image."""

    def __init__(self, model_id: str, **options: Any) -> None:
        """Keep this cheap, and load no weights."""
        self.model_id = model_id
        self.options = options

    @abstractmethod
    def preprocess(self, media: Media) -> Preprocessed:
        """Runs in a preprocessor, without a GPU or `build`. A `ValueError` becomes a 400."""

    @abstractmethod
    def build(self, model_id: str) -> None:
        """Load weights and capture graphs. Runs in an encoder, on the thread that runs batches."""

    @abstractmethod
    def forward_batch(
        self, items: Sequence[Any], target_bucket: int | None
    ) -> Sequence["torch.Tensor"]:
        """One `[rows, width]` tensor per item, in order. Without a bucket, run eagerly."""

    def graph_status(self) -> GraphStatus:
        """Shown by `GET /v1/pool`. Called from another thread, even during a batch."""
        return GraphStatus(eager_reason="the backend reports no graphs")

    def weight_bytes(self) -> int | None:
        """Shown by `GET /v1/pool`."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what `build` took."""
