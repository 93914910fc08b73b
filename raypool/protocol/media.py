"""The records of one item on its way from a file to its layout, its pixels and its embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


ObjectRef: TypeAlias = Any
ActorHandle: TypeAlias = Any
"""Ray's classes of these names. Records only hold them, so this package never imports Ray."""

SMALL_BYTES = 64 << 10
"""Up to this size, handling data on the spot costs less than a thread or the object store."""

Key: TypeAlias = str
Modality: TypeAlias = Literal["image", "video", "audio"]
"""As vLLM names them. Past its decoding, the pool treats a clip as it does an image."""
MODALITIES: tuple[Modality, ...] = ("image", "video", "audio")
Kind: TypeAlias = Modality | Literal["document"]
"""What a request may send. A document is a PDF or a TIFF, each of whose pages is an image."""
Reuse: TypeAlias = Literal["covered", "cached", "joined", "encoded"]
"""What a request's item cost: nothing, as the engine's own caches covered it; a copy of cached
embeddings; a wait for another request's encoding; or a run of the tower."""
Purpose: TypeAlias = Literal["encode", "describe", "rebuild"]
"""Why a file is prepared: for a tower, for its tokens alone, or for an admitted request's want."""
Need: TypeAlias = Literal["layout", "rows", "pixels"]
"""What a caller must be sure of getting for an image. Pixels will do for all three."""
TowerVersion: TypeAlias = str
"""Empty for the weights that the pool started with. For any others, their checksum."""

LAYOUTS_BYTES = 128 << 20
"""For the router, and for each front end. A screenshot's layout is about 8 kB."""
_OVERHEAD_BYTES = 1024
"""The router's own memory per entry. Counting it bounds a cache of tiny entries too."""


@dataclass(frozen=True)
class Layout:
    """How an image sits in a prompt."""

    cost: int
    """The number of rows."""
    expansion: bytes | None = None
    """From the `vllm` backend: vLLM's prompt updates and small metadata, pickled."""
    tokens: tuple[int, ...] | None = None
    """From another backend: the span, if it is not just `cost` image tokens."""
    grid: tuple[int, int] | None = None
    claimed: bool = False
    """A client's word for the tensors that it supplied, which only the tower can confirm."""
    modality: Modality = "image"
    pages: int = 1
    """For a page: how many its document has."""
    page_sizes: tuple[tuple[int, int], ...] = ()
    """For the first of several pages: the width and height at which each page is drawn."""

    @property
    def nbytes(self) -> int:
        return len(self.expansion or b"") + 8 * len(self.tokens or ()) + 128 * len(self.page_sizes)


Layouts: TypeAlias = Sequence[tuple[Key, Layout]]
"""A prompt's images, in order."""


@dataclass(frozen=True)
class Rows:
    """An image's embeddings. Bytes, since Ray shares numpy's memory and numpy has no bfloat16."""

    data: "NDArray[np.uint8]"
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Tensors:
    """An image that a client sends already processed, in vLLM's wire format."""

    data: str
    span: tuple[int, ...]
    layout: Layout | None = None
    """Known if this pool rendered these very tensors."""
    modality: Modality = "image"

    def __len__(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class Cached:
    """An image that a client names by its key alone."""

    key: Key


File: TypeAlias = bytes | Tensors
"""What a preprocessor takes."""


@dataclass(frozen=True)
class Part:
    """An image as a request gives it."""

    source: Any
    """A URL or another `ImageSource`, `Tensors`, `Cached`, or `None` if it has only a uuid."""
    uuid: str | None = None
    modality: Modality = "image"
    is_document: bool = False
    """A document stands for its pages, each of which is an image."""

    @property
    def kind(self) -> Kind:
        """What an error calls it."""
        return "document" if self.is_document else self.modality


@dataclass(frozen=True)
class Options:
    """A request's own settings for its images, where they differ from the pool's."""

    processor: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's `mm_processor_kwargs`."""
    decoding: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's `media_io_kwargs` for this modality. For a clip, all of them, if any differs."""


@dataclass(frozen=True)
class PromptMedia:
    """The images of one prompt, and what the request says about them."""

    parts: Sequence[Part] = ()
    options: Mapping[Modality, Options] = field(default_factory=dict)
    cache_salt: str | None = None
    max_tokens: int | None = None
    """The context that the prompt must fit, unless its tokens are only counted or handed out."""
    max_images: int | None = None
    """The model's limit for one prompt, in which each page of a document counts."""


@dataclass(frozen=True)
class KeyedFile:
    """An image that has been read and hashed."""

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


@dataclass(frozen=True)
class Seen:
    """An image that a tower has had. An engine may well need no rows for it."""

    key: Key
    layout: Layout


@dataclass(frozen=True)
class Prepared:
    """An image that is ready for a tower."""

    key: Key
    layout: Layout
    pixels: ObjectRef
    """A list with one pickled item, or with one for each tile, in the form that travels."""
    nbytes: int = 0
    tiles: tuple[Key, ...] = ()
    """If its tiles or frames encode apart: their keys, which are hashes of their pixels."""
    tile_costs: tuple[int, ...] = ()
    """Unless they are all equal."""
    whole_bytes: int = 0
    """Of the processor's tensors, as render hands them out."""


@dataclass(frozen=True)
class Encoded:
    """An image that is ready for an engine. Holding it keeps its rows alive, evicted or not."""

    key: Key
    layout: Layout
    rows: tuple[ObjectRef, ...]
    """In one piece, or in one for each tile."""
    tiles: tuple[Key, ...] = ()
    tower: TowerVersion = ""


def entry_bytes(layout: Layout, stored_bytes: int = 0) -> int:
    return stored_bytes + layout.nbytes + _OVERHEAD_BYTES
