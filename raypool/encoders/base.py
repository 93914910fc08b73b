"""The contract between raypool and a vision encoder."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

from raypool.errors import BadRequestError
from raypool.protocol.media import Layout, Tensors
from raypool.protocol.status import GraphStatus
from raypool.results import ImageLayout

if TYPE_CHECKING:
    import torch

    from raypool.config import Config
    from raypool.media.decode import Media


@dataclass(frozen=True)
class Preprocessed:
    item: Any
    """What `forward_batch` receives for this image. It must pickle."""
    cost: int
    """How many rows `forward_batch` returns for it."""
    _: KW_ONLY
    tokens: Sequence[int] | None = None
    """The image's span, if not just `cost` of `image_token_id`. Rows land on that id alone."""
    grid: tuple[int, int] | None = None
    """The height and width in which the rows lie. M-RoPE models need it."""
    expansion: bytes | None = None
    """vLLM's prompt updates, from a backend that `uses_model_processor`."""

    def __post_init__(self) -> None:
        if self.cost < 1:
            raise ValueError(f"it yields {self.cost} rows, and an image needs at least 1")
        if self.grid is not None and (min(self.grid) < 1 or prod(self.grid) != self.cost):
            raise RuntimeError(f"a grid of {self.grid} does not hold {self.cost} rows")
        if self.grid is not None and self.tokens is not None:
            raise RuntimeError("M-RoPE lays a grid out densely, so it cannot go with `tokens`")

    @property
    def layout(self) -> Layout:
        tokens = None if self.tokens is None else tuple(map(int, self.tokens))
        return Layout(int(self.cost), self.expansion, tokens, self.grid)


@dataclass(frozen=True)
class Packed:
    """An item in the form in which it is cached and travels to an encoder."""

    pieces: Sequence[Any]
    """One, or one for each tile, if tiles encode on their own."""
    tile_hashes: Sequence[str] = ()
    """Of each tile's pixels. Images that share a tile then share its rows."""
    tile_costs: Sequence[int] = ()
    """The rows of each tile, unless they are all equal."""
    whole_bytes: int = 0
    """The size of the item before it was packed, if render hands it out."""


class EncoderBackend(ABC):
    """Constructed in every preprocessor and every encoder. Attributes are read after `build`."""

    buckets: Sequence[int] | None = None
    """The buckets: the batch costs that there is a graph for. Before `build`, raypool sets it to
    `router.buckets` if that is given, and empties it if `encoder.graphs` is off."""
    max_batch_cost: int | None = None
    """The budget of one batch. By default, the top bucket."""
    max_batch_items: int | None = None
    image_token_id: int | None = None
    """The token that rows replace. By default the model's own, or a spare one on a text model."""
    embeddings_width: int | None = None
    """Set by a backend that takes embeddings of this width. They come in `data:` URIs only."""
    width: int | None = None
    """Of a row. By default it is measured on a generated image."""
    uses_model_processor: ClassVar[bool] = False
    """Whether its items and layouts are those of vLLM's processor for the served model. Prompts
    are then expanded by that processor, and clients may exchange its tensors."""

    def __init__(self, model_id: str, **options: Any) -> None:
        """Keep this cheap, and load no weights."""
        self.model_id = model_id
        self.options = options

    @classmethod
    def arguments_from_pool(cls, config: "Config", width: int) -> dict[str, Any]:
        """Constructor arguments that come from the pool. `width` is what the model takes."""
        return {}

    @abstractmethod
    def preprocess(self, media: "Media") -> Preprocessed:
        """Runs in a preprocessor, without a GPU or `build`. A `ValueError` becomes a 400."""

    @abstractmethod
    def build(self, model_id: str) -> None:
        """Load weights and capture graphs. Runs in an encoder, on the thread that runs batches."""

    @abstractmethod
    def forward_batch(
        self, items: Sequence[Any], target_bucket: int | None
    ) -> Sequence["torch.Tensor"]:
        """One `[rows, width]` tensor per item, in order. Without a bucket, run eagerly."""

    def pack_item(self, item: Any, cost: int) -> Packed:
        """Runs in a preprocessor, on what `preprocess` made."""
        return Packed([item])

    def unpack_items(self, pieces: Sequence[Any]) -> Sequence[Any]:
        """From packed pieces to what `forward_batch` takes. It runs beside the batch before."""
        return pieces

    def preprocess_tensors(self, tensors: Tensors) -> tuple[Any, Layout]:
        """In place of `preprocess`, for an image that a client sends already processed."""
        raise BadRequestError("this backend takes no kwargs_data; send content_parts")

    def restore_layout(self, stored: ImageLayout) -> Layout:
        """The layout of an image that `raypool embed` stored."""
        grid = json.loads(stored.metadata)
        tokens = None if all(stored.mask) else tuple(stored.tokens)
        return Layout(stored.cost, tokens=tokens, grid=grid and tuple(grid))

    def span_tokens(self, layout: Layout) -> Sequence[int]:
        """The tokens of an item's span, if the backend chooses them. A stored probe holds them."""
        return layout.tokens or ()

    def tower_weights(self) -> "Iterable[torch.Tensor] | None":
        """All the weights that it runs. With them, stored embeddings also serve a fine-tune."""
        return None

    def model_settings(self) -> Mapping[str, Any]:
        """The model's own configs that it follows. A fine-tune must have the same for its media."""
        return {}

    def graph_status(self) -> GraphStatus | None:
        """Shown by `GET /v1/pool`. Called from another thread, even during a batch."""
        return None

    def weight_bytes(self) -> int | None:
        """Shown by `GET /v1/pool`."""
        return None

    def model_tensors(self) -> "Mapping[str, torch.Tensor] | None":
        """The served model's tensors that it runs, as vLLM names and holds them, if it does so.

        A weight update overwrites them in place, within `updating_tensors`.
        """
        return None

    def updating_tensors(self, is_as_built: bool) -> AbstractContextManager[None]:
        """On leaving, renew what was derived from them. The flag tells of the new values."""
        return nullcontext()

    def give_up_memory(self) -> None:  # noqa: B027
        """The pool goes to sleep. Move off the GPU, which a trainer is about to use."""

    def take_back_memory(self) -> None:  # noqa: B027
        """The pool wakes. No batch has run since `give_up_memory`."""

    def close(self) -> None:  # noqa: B027
        """Release what `build` took."""
