"""The contract between raypool and a vision encoder."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

from raypool.errors import BadRequestError
from raypool.protocol.media import Forecast, Layout, Tensors
from raypool.protocol.status import GraphStatus
from raypool.results import ImageLayout

if TYPE_CHECKING:
    import torch

    from raypool.config import Config
    from raypool.media.decode import Media


@dataclass(frozen=True)
class Preprocessed:
    """The result of `EncoderBackend.preprocess`: one item's tower input, and its layout."""

    item: Any
    """What `forward_batch` receives for this item. It must pickle."""
    cost: int
    """The item's number of embedding tokens: how many rows `forward_batch` returns for it."""
    _: KW_ONLY
    tokens: Sequence[int] | None = None
    """The token ids of the item's span, unless it is just `image_token_id` repeated `cost` times.

    Embeddings go only to the positions that hold `image_token_id`.
    """
    grid: tuple[int, int] | None = None
    """The height and width of the grid that the embedding tokens form. M-RoPE models need it."""
    expansion: bytes | None = None
    """vLLM's prompt updates, from a backend that `uses_model_processor`."""

    def __post_init__(self) -> None:
        if self.cost < 1:
            raise ValueError(
                f"it yields {self.cost} embedding tokens, and an item needs at least 1"
            )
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
    """The whole item as one piece, or one piece per tile if each tile is encoded on its own."""
    tile_hashes: Sequence[str] = ()
    """The hash of each tile's pixels. Items that share a tile then share the tile's embeddings."""
    tile_costs: Sequence[int] = ()
    """Each tile's number of embedding tokens. Empty if all tiles have the same number."""
    whole_bytes: int = 0
    """The item's size before packing, which is what it counts for in a render route's response."""


class EncoderBackend(ABC):
    """The base class of a backend, which preprocesses media and runs a tower on it.

    raypool constructs the backend in every preprocessor and every encoder. It reads the attributes
    after `build`.
    """

    buckets: Sequence[int] | None = None
    """The batch sizes, in embedding tokens, for which the backend has a graph.

    Before `build`, raypool sets this attribute to `router.buckets` if the config has that key, or
    to `()` if `encoder.graphs` is off.
    """
    max_batch_cost: int | None = None
    """The most embedding tokens in one batch. The default is the largest bucket."""
    max_batch_items: int | None = None
    max_item_cost: int | None = None
    """The largest item that the encoder gets, if the engines can encode the larger ones.

    raypool sets this attribute before `build`, and only for the `vllm` backend.
    """
    may_raise_item_cost: bool = False
    """Whether `build` may raise `max_item_cost` to what its GPU affords."""
    image_token_id: int | None = None
    """The token id that stands in the prompt for each embedding token.

    The default is the model's own image token, or a spare token on a text-only model.
    """
    embeddings_width: int | None = None
    """The width of the embeddings that clients send, if the backend takes embeddings as its input.

    Clients may send them in `data:` URIs only.
    """
    width: int | None = None
    """The width of the embeddings. By default, raypool measures it on a generated image."""
    uses_model_processor: ClassVar[bool] = False
    """Whether the backend's items and layouts come from vLLM's processor for the served model.

    If so, that processor also expands prompts, and clients may send and receive its tensors.
    """

    def __init__(self, model_id: str, **options: Any) -> None:
        """Keep this cheap, and load no weights."""
        self.model_id = model_id
        self.options = options

    @classmethod
    def arguments_from_pool(cls, config: "Config", width: int) -> dict[str, Any]:
        """Return extra constructor arguments. `width` is the language model's embedding width."""
        return {}

    @abstractmethod
    def preprocess(self, media: "Media") -> Preprocessed:
        """Turn one file into the tower's input. A `ValueError` becomes a 400.

        It runs in a preprocessor, which has no GPU and never calls `build`.
        """

    @abstractmethod
    def build(self, model_id: str) -> None:
        """Load weights and capture graphs. Runs in an encoder, on the thread that runs batches."""

    @abstractmethod
    def forward_batch(
        self, items: Sequence[Any], target_bucket: int | None
    ) -> Sequence["torch.Tensor"]:
        """Return one `[rows, width]` tensor per item, in order. Without a bucket, run eagerly."""

    def pack_item(self, item: Any, cost: int) -> Packed:
        """Pack an item from `preprocess` for the cache and for transfer. Runs in a preprocessor."""
        return Packed([item])

    def unpack_items(self, pieces: Sequence[Any]) -> Sequence[Any]:
        """Turn packed pieces into items for `forward_batch`, while the previous batch runs."""
        return pieces

    def forecast_clip(self, media: "Media") -> Forecast:
        """Tell a clip's size without decoding it. Runs in a preprocessor, beside `preprocess`."""
        return Forecast()

    def preprocess_tensors(self, tensors: Tensors) -> tuple[Any, Layout]:
        """Take the place of `preprocess` for an item that a client sends already processed."""
        raise BadRequestError("this backend takes no kwargs_data; send content_parts")

    def restore_layout(self, stored: ImageLayout) -> Layout:
        """Rebuild the layout of an item that `raypool embed` stored."""
        grid = json.loads(stored.metadata)
        tokens = None if all(stored.mask) else tuple(stored.tokens)
        return Layout(stored.cost, tokens=tokens, grid=grid and tuple(grid))

    def span_tokens(self, layout: Layout) -> Sequence[int]:
        """Return an item's span, if the backend chooses its tokens. Stored probes hash them."""
        return layout.tokens or ()

    def tower_weights(self) -> "Iterable[torch.Tensor] | None":
        """Return all the tower's weights, so that stored embeddings can also serve a fine-tune."""
        return None

    def model_settings(self) -> Mapping[str, Any]:
        """Return the model's configs that the backend follows.

        To use stored embeddings, a fine-tune must have the same media settings in these configs.
        """
        return {}

    def graph_status(self) -> GraphStatus | None:
        """Shown by `GET /v1/pool`. Called from another thread, even during a batch."""
        return None

    def weight_bytes(self) -> int | None:
        """Shown by `GET /v1/pool`."""
        return None

    def model_tensors(self) -> "Mapping[str, torch.Tensor] | None":
        """Return the served model's tensors that the backend runs, as vLLM names and holds them.

        Return `None` if it runs no such tensors. A weight update overwrites the tensors in place,
        within `updating_tensors`.
        """
        return None

    def updating_tensors(self, is_as_built: bool) -> AbstractContextManager[None]:
        """Return the context manager within which an update overwrites `model_tensors`.

        On exit, it must recompute whatever was derived from those tensors. `is_as_built` is true if
        the new weights equal the ones that `build` loaded.
        """
        return nullcontext()

    def pause_background_work(self, is_paused: bool) -> None:  # noqa: B027
        """Stop or resume compiling, as the pool gets busy or idle. Called from another thread."""

    def give_up_memory(self) -> None:  # noqa: B027
        """Move off the GPU when the pool goes to sleep, as a trainer is about to use the GPU."""

    def take_back_memory(self) -> None:  # noqa: B027
        """Move back to the GPU when the pool wakes. No batch has run since `give_up_memory`."""

    def close(self) -> None:  # noqa: B027
        """Release what `build` took."""
