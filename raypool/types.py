"""The records that cross actor boundaries. The router reads them, so none holds a torch object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from ray import ObjectRef
    from ray.actor import ActorHandle

    from raypool.config import Config
    from raypool.errors import RaypoolError

SMALL_BYTES = 64 << 10
"""Up to this size, handling data on the spot costs less than a thread or the object store."""

Key: TypeAlias = str
Modality: TypeAlias = Literal["image", "video", "audio"]
"""As vLLM names them. Past its decoding, the pool treats a clip as it does an image."""
MODALITIES: tuple[Modality, ...] = ("image", "video", "audio")
Kind: TypeAlias = Modality | Literal["document"]
"""What a request may send. A document is a PDF or a TIFF, each of whose pages is an image."""
EngineCache: TypeAlias = Literal["prefix", "mm", "encoder"]
Source: TypeAlias = Literal["hit", "joined", "miss"]
Reuse: TypeAlias = Literal["covered", "cached", "encoded"]
"""What a prompt's image took: nothing, as the engine's caches held it; rows; or the tower."""
Purpose: TypeAlias = Literal["encode", "describe", "rebuild"]
"""Why a file is prepared: for a tower, for its tokens alone, or for an admitted request's want."""
Need: TypeAlias = Literal["layout", "rows", "pixels"]
"""What a caller must be sure of getting for an image. Pixels will do for all three."""
TowerVersion: TypeAlias = str
"""Empty for the weights that the pool started with. For any others, their checksum."""
Runs: TypeAlias = Sequence[tuple[int, int]]
"""Stretches of an engine's region, each an offset and a length in bytes."""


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
class Keyed:
    """An image that has been read and hashed."""

    key: Key
    file: "File | ObjectRef | None"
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
    pixels: "ObjectRef"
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
    rows: "tuple[ObjectRef, ...]"
    """In one piece, or in one for each tile."""
    tiles: tuple[Key, ...] = ()
    tower: TowerVersion = ""


@dataclass(frozen=True)
class Want:
    """An engine's call for an image's rows."""

    ticket: int
    key: Key


@dataclass(frozen=True)
class Waited:
    """An engine's word that a request has been without its next image's rows for this long."""

    seconds: float


@dataclass(frozen=True)
class Generation:
    """One call of vLLM's `generate`."""

    request_id: str
    prompt: Any
    params: Any
    options: dict[str, Any]
    engine: int | None = None
    """The replica that the client asked for."""

    @property
    def keys(self) -> list[Key]:
        return [key for keys in self.prompt.get("mm_hashes", {}).values() for key in keys]

    @property
    def adapter(self) -> str | None:
        return getattr(self.options.get("lora_request"), "lora_name", None)

    @property
    def prefix(self) -> tuple[list[int], dict[int, Key], str | None]:
        """What an engine's prefix cache goes by: tokens, the keys by offset, and a salt."""
        images = {
            span.offset: key
            for modality, keys in self.prompt.get("mm_hashes", {}).items()
            for span, key in zip(self.prompt["mm_placeholders"][modality], keys, strict=True)
        }
        salt = self.prompt.get("cache_salt")
        salt = repr((self.adapter, salt)) if self.adapter else salt
        return self.prompt["prompt_token_ids"], images, salt


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. The first four fields are those of `--lora-modules`."""

    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False
    id: int = 0
    """vLLM's, which the supervisor assigns. Each load gets a new one."""
    digest: str = ""
    """Of its files."""


@dataclass(frozen=True)
class Identity:
    """What decides an item's embeddings, as far as that is known before any weights are loaded."""

    checkpoint: str = ""
    """A hash of the whole model's revision or files, and of the arguments that load them."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The dtype, and the settings of the backend, the processor and the image decoder."""
    clip_settings: dict[Modality, dict[str, Any]] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    """Their versions, which no key includes."""


@dataclass(frozen=True)
class Probe:
    """What an encoder made of one fixed file."""

    layout: str
    """A hash of the file's tokens and of the shape of its embeddings."""
    sketch: list[float]
    """A random projection of its embeddings."""


@dataclass(frozen=True)
class Measurement:
    """What an encoder finds out about itself once it has loaded its tower."""

    tower: str | None
    """The checksum of the tower's weights. `None` if the backend does not show them."""
    model_settings: dict[str, Any]
    """What the checkpoint's own files say about its towers and processors, by dotted name."""
    probes: dict[Modality, Probe]


@dataclass(frozen=True)
class Preloaded:
    """What `cache.preload` has loaded. It is empty if all of that has the pool's own keys."""

    keys: frozenset[Key] = frozenset()
    fingerprints: dict[Modality, tuple[str, ...]] = field(default_factory=dict)
    """The fingerprints, other than the pool's, that these keys may include. Likeliest first."""


@dataclass(frozen=True)
class Resolved:
    """The config and the model, as seen from where the tower runs."""

    config: "Config"
    """With dtype and revision pinned."""
    fingerprint: str
    has_tower: bool
    width: int
    """Of the rows that the language model takes."""
    vocab_size: int
    needs_grid: bool
    max_model_len: int = 0
    """The model's own limit, which an engine may lower."""
    max_items: dict[Modality, int] = field(default_factory=dict)
    """In one prompt, for each modality that the pool serves."""
    decoders: dict[Modality, str] = field(default_factory=dict)
    """In clips' keys, beside the fingerprint: a hash of the pool's settings for decoding them."""
    uses_model_processor: bool = False
    """As the backend says of itself."""
    value_bytes: int = 4
    """Of one number in a row."""
    files: dict[str, str] = field(default_factory=dict)
    """The digests of a local model's files and of a projector, which can change under a pool."""
    identity: Identity = field(default_factory=Identity)
    model_digests: dict[str, str] = field(default_factory=dict)
    """For a model in a folder, by file name. Format 2's fingerprint included them."""
    model_times: list[tuple[str, int, int]] = field(default_factory=list)
    """The name, size and time of each file in that folder, which format 1's included."""

    def fingerprint_for(self, modality: Modality, stored: str | None = None) -> str:
        """What this modality's keys include, in the pool or in a folder with this fingerprint."""
        return (stored or self.fingerprint) + self.decoders.get(modality, "")


@dataclass(frozen=True)
class PoolInfo:
    """What a front end must know, as settled at start-up."""

    resolved: Resolved
    encoder: "EncoderInfo"
    engine: "EngineInfo | None"
    """`None` in a pool without engines."""
    preloaded: Preloaded = field(default_factory=Preloaded)

    @property
    def max_model_len(self) -> int:
        return (self.engine or self.resolved).max_model_len

    def max_items(self, modality: Modality) -> int:
        """Only its engines know how many images a text model takes."""
        own = self.resolved.max_items[modality]
        return self.engine.max_images if self.engine and modality == "image" else own


@dataclass(frozen=True)
class Roster:
    """The actors that a front end may call now."""

    version: int = 0
    router: "ActorHandle | None" = None
    engines: "dict[int, ActorHandle]" = field(default_factory=dict)
    silent: frozenset[int] = frozenset()
    """The engines that have stopped answering. They get no request, but may come back."""
    draining: bool = False
    closing: bool = False
    """The drain's time is up."""
    paused: frozenset[int] = frozenset()
    is_asleep: bool = False
    """Whether any encoder is, so that a long wait for rows is no failure."""
    adapters: tuple[Adapter, ...] = ()
    stranded: dict[int, str] = field(default_factory=dict)
    """The engines that serve nothing until a trainer sends its weights, each with the cause."""
    suspects: dict[str, int | None] = field(default_factory=dict)
    """By fingerprint, the requests that may have crashed an engine. Each may run only on that
    engine, or with `None` on no engine."""


@dataclass(frozen=True)
class Handles:
    """All that a front end needs in order to serve."""

    info: PoolInfo
    engines: int
    roster: Roster


@dataclass(frozen=True)
class Process:
    pid: int
    node: str
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class GraphStatus:
    graph_runs: int = 0
    eager_runs: int = 0
    graphs: Literal["ready", "compiling", "off", "failed"] = "off"
    eager_reason: str | None = None


@dataclass(frozen=True)
class EncoderInfo:
    """What an encoder reports after `build`."""

    buckets: tuple[int, ...]
    max_batch_cost: int | None
    max_batch_items: int | None
    width: int
    image_token_id: int | None = None
    embeddings_width: int | None = None
    weight_bytes: int | None = None
    tower_names: tuple[str, ...] | None = None
    """The model's tensors that it holds, if it can follow their updates."""
    tower_checksum: str = ""


@dataclass(frozen=True)
class Audit:
    """What one image costs, and how its graphed rows compare with eager's."""

    cost: int
    prepare_s: float
    eager_s: float
    graphed_s: float | None = None
    error: float | None = None
    mismatch: str | None = None


@dataclass(frozen=True)
class FileReport:
    layout: Layout
    tiles: tuple[Key, ...]
    nbytes: int
    seconds: float
    tile_costs: tuple[int, ...] = ()
    whole_bytes: int = 0


@dataclass(frozen=True)
class BatchReport:
    outcomes: "list[int | RaypoolError]"
    """For each image, the size of its rows in bytes, or its error."""
    seconds: float


@dataclass(frozen=True)
class EngineInfo:
    """What an engine reports once it has started."""

    max_model_len: int
    encoder_budget: int
    """The most rows that one item may have."""
    max_images: int
    max_num_seqs: int
    weight_bytes: int
    region_bytes: int
    largest_image: int
    """The most rows that the model makes of one image, or of one clip if it takes no images."""
    world_size: int = 1


@dataclass
class Trace:
    """What one request cost."""

    seconds: dict[str, float] = field(default_factory=dict)
    """By stage: read, prepare, render, encode (the wait for rows), generate."""
    sources: list[Source] = field(default_factory=list)
    """Where the rows of each distinct image came from."""
