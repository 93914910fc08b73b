"""What the supervisor tells the other processes about the pool as a whole."""

from dataclasses import dataclass, field

from raypool.config import Config
from raypool.protocol.encoder import EncoderInfo
from raypool.protocol.engine import EngineInfo
from raypool.protocol.media import ActorHandle, Modality
from raypool.protocol.stored import Identity, Preloaded
from raypool.protocol.training import Adapter


@dataclass(frozen=True)
class ResolvedModel:
    """The config and the model, as seen from where the tower runs."""

    config: Config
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

    resolved: ResolvedModel
    encoder: EncoderInfo
    engine: EngineInfo | None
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
    router: ActorHandle | None = None
    engines: dict[int, ActorHandle] = field(default_factory=dict)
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
class PoolSnapshot:
    """All that a front end needs in order to serve."""

    info: PoolInfo
    engines: int
    roster: Roster
