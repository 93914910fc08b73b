"""The records of one item on its way from a file to its layout, its pixels and its embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


ObjectRef: TypeAlias = Any
ActorHandle: TypeAlias = Any
"""Aliases for Ray's classes of these names, so that this package never imports Ray."""

SMALL_BYTES = 64 << 10
"""Up to this size, handling data inline costs less than using a thread or the object store."""

KEEP_IN_CACHE = "keep_in_cache"
"""The parameter with which a request leaves its new media out of the pool's caches."""

Key: TypeAlias = str
Modality: TypeAlias = Literal["image", "video", "audio"]
"""vLLM's names for the modalities. Once a clip is decoded, the pool treats it like an image."""
MODALITIES: tuple[Modality, ...] = ("image", "video", "audio")
Kind: TypeAlias = Modality | Literal["document"]
"""What a request may send. A document is a PDF or a TIFF, each of whose pages is an image."""
Reuse: TypeAlias = Literal["covered", "cached", "joined", "encoded"]
"""How an item was reused. `covered`: the engine's own caches held it. `cached`: the pool had its
embeddings. `joined`: it was being encoded for another request. `encoded`: the tower ran."""
Purpose: TypeAlias = Literal["encode", "describe", "rebuild"]
"""Why a file is prepared. `encode`: for the tower. `describe`: only to render or count its tokens.
`rebuild`: to make embeddings again for a request that is already admitted."""
Need: TypeAlias = Literal["layout", "rows", "pixels"]
"""The least that a caller must get for an item. Pixels satisfy all three needs."""
TowerVersion: TypeAlias = str
"""The checksum of the tower's weights, or empty for the weights that the pool started with."""

LAYOUTS_BYTES = 128 << 20
"""The size of the layout cache in the router and in each front end. A screenshot takes 8 kB or
so."""
_OVERHEAD_BYTES = 1024
"""The router's own memory per entry. Counting it bounds a cache of tiny entries too."""


@dataclass(frozen=True)
class Layout:
    """How an item's marker expands into placeholder tokens in a prompt."""

    cost: int
    """The number of embedding tokens."""
    expansion: bytes | None = None
    """From the `vllm` backend: vLLM's prompt updates and small metadata, pickled."""
    tokens: tuple[int, ...] | None = None
    """From another backend: the span, if it is not just `cost` image tokens."""
    grid: tuple[int, int] | None = None
    claimed: bool = False
    """Whether this layout is a client's claim about its own tensors. Only the tower can confirm
    it."""
    modality: Modality = "image"
    pages: int = 1
    """For a page: the number of pages in its document."""
    page_sizes: tuple[tuple[int, int], ...] = ()
    """For the first of several pages: the width and height at which each page is drawn."""

    @property
    def nbytes(self) -> int:
        return len(self.expansion or b"") + 8 * len(self.tokens or ()) + 128 * len(self.page_sizes)


Layouts: TypeAlias = Sequence[tuple[Key, Layout]]
"""The key and the layout of each of a prompt's items, in order."""


class Forecast(NamedTuple):
    """Lower bounds on what an item will become, known before it is decoded. 0 means unknown."""

    cost: int = 0
    tensor_bytes: int = 0


@dataclass(frozen=True)
class Rows:
    """An item's embeddings, as a numpy array of raw bytes.

    Ray shares a numpy array's memory without a copy, but numpy has no bfloat16.
    """

    data: "NDArray[np.uint8]"
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Tensors:
    """An item that a client sends already processed, in vLLM's wire format."""

    data: str
    span: tuple[int, ...]
    layout: Layout | None = None
    """The item's layout, which is known only if this pool rendered exactly these tensors."""
    modality: Modality = "image"

    def __len__(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class Cached:
    """An item that a client names by its key alone."""

    key: Key


File: TypeAlias = bytes | Tensors
"""What a preprocessor takes."""


@dataclass(frozen=True)
class Part:
    """An item as a request gives it, before it is read."""

    source: Any
    """A URL or other `ImageSource`, `Tensors`, `Cached`, or `None` if the item has only a uuid."""
    uuid: str | None = None
    modality: Modality = "image"
    is_document: bool = False
    """A document stands for its pages, each of which is an image."""
    page: int | None = None
    """The only page that a document stands for, from 1, if the request has chosen one."""
    prompt_name: str | None = None
    """What errors call the item's prompt, such as `document 3`, if its request has several."""

    @property
    def kind(self) -> Kind:
        """The word for this item in an error message."""
        return "document" if self.is_document else self.modality


@dataclass(frozen=True)
class Options:
    """A request's own settings for its media, where they differ from the pool's."""

    processor: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's `mm_processor_kwargs`."""
    decoding: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's `media_io_kwargs` for this modality. For a clip, this holds all the settings if any of
    them differs from the pool's."""
    among: int = 1
    """The image is processed as one of this many. It is 1, or else the model's `crowd_size`."""


@dataclass(frozen=True)
class PromptMedia:
    """The items of one prompt, with the request's options and limits for them."""

    parts: Sequence[Part] = ()
    options: Mapping[Modality, Options] = field(default_factory=dict)
    cache_salt: str | None = None
    max_tokens: int | None = None
    """The context length that the prompt must fit. `None` if it is only tokenized or rendered."""
    max_images: int | None = None
    """The model's limit on images in one prompt. Each page of a document counts as an image."""
    is_one_prompt: bool = True
    """False if the items share no prompt, so that each is processed as if it were alone."""


@dataclass(frozen=True)
class KeyedFile:
    """An item whose file has been read and hashed."""

    key: Key
    file: File | ObjectRef | None
    """`None` if the client named only the key."""
    nbytes: int = 0
    modality: Modality = "image"
    options: Options = field(default_factory=Options)
    page: int | None = None
    """If the file is a document: the number of this page, from 1."""
    pages: int = 1
    """How many pages share the file, once that is known."""
    is_kept: bool = True
    """Whether the pool's caches may keep the pixels and embeddings that are made of the file."""


@dataclass(frozen=True)
class Seen:
    """The key and the layout of an item, usually one that has been encoded before.

    An engine's own caches may cover such an item, so its embeddings may never be needed.
    """

    key: Key
    layout: Layout


@dataclass(frozen=True)
class Prepared:
    """An item that has been decoded and processed, and is ready for the tower."""

    key: Key
    layout: Layout
    pixels: ObjectRef
    """A ref to the packed pixels: a list with one pickle for the item, or one for each tile."""
    nbytes: int = 0
    tiles: tuple[Key, ...] = ()
    """The keys of the tiles, if the item is encoded tile by tile. Each hashes the tile's pixels."""
    tile_costs: tuple[int, ...] = ()
    """The cost of each tile. It is empty if all tiles cost the same."""
    whole_bytes: int = 0
    """The size of the processor's tensors before packing, which is how rendering returns them."""
    is_kept: bool = True
    """Whether the pool's caches may keep these pixels, and the embeddings that are made of them."""


@dataclass(frozen=True)
class Encoded:
    """An item with its embeddings. Holding this record keeps them alive, even after eviction."""

    key: Key
    layout: Layout
    rows: tuple[ObjectRef, ...]
    """One ref for the item's embeddings, or one for each tile's."""
    tiles: tuple[Key, ...] = ()
    tower: TowerVersion = ""


def entry_bytes(layout: Layout, stored_bytes: int = 0) -> int:
    return stored_bytes + layout.nbytes + _OVERHEAD_BYTES
