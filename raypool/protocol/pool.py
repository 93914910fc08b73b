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
    """The config and the facts about the model, as resolved on a node that runs the tower."""

    config: Config
    """The config, with the dtype and the revision pinned."""
    fingerprint: str
    has_tower: bool
    width: int
    """The width of the embeddings that the language model takes."""
    vocab_size: int
    needs_grid: bool
    max_model_len: int = 0
    """The model's own context length, which an engine may lower."""
    max_items: dict[Modality, int] = field(default_factory=dict)
    """The most items in one prompt, for each modality that the pool serves."""
    decoders: dict[Modality, str] = field(default_factory=dict)
    """For video and audio, a hash of the pool's decoding settings. A clip's key includes it."""
    uses_model_processor: bool = False
    """The backend's own `uses_model_processor`."""
    crowd_size: int | None = None
    """From this many images in a prompt, the model processes each otherwise. Few models do."""
    value_bytes: int = 4
    """The size of one number in an embedding."""
    files: dict[str, str] = field(default_factory=dict)
    """The digests of a local model's files and of a projector, which may change while a pool
    runs."""
    identity: Identity = field(default_factory=Identity)
    model_digests: dict[str, str] = field(default_factory=dict)
    """The digest of each file of a local model, by name. Format 2's fingerprint included these."""
    model_times: list[tuple[str, int, int]] = field(default_factory=list)
    """The name, size and time of each file of a local model. Format 1's fingerprint included
    these."""

    @property
    def engines_encode(self) -> bool:
        return self.has_tower and self.config.engines_may_encode

    def fingerprint_for(self, modality: Modality, stored: str | None = None) -> str:
        """The fingerprint in this modality's keys. `stored` replaces the pool's own fingerprint."""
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
        """The most items in one prompt. Only an engine knows how many images a text model takes."""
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
    """Whether the drain has timed out, so that front ends fail their remaining requests."""
    paused: frozenset[int] = frozenset()
    is_asleep: bool = False
    """Whether any encoder is asleep. A long wait for embeddings is then not a failure."""
    adapters: tuple[Adapter, ...] = ()
    stranded: dict[int, str] = field(default_factory=dict)
    """The engines that serve nothing until a trainer sends its weights, each with the cause."""
    suspects: dict[str, int | None] = field(default_factory=dict)
    """The requests that may have crashed an engine, by the request's fingerprint. The value is the
    only engine on which the request may run, or `None` if it may run on no engine."""

    def changes_tower(self, adapter: str) -> bool:
        """Whether the adapter of this name changes the tower or its connector."""
        return any(each.changes_tower for each in self.adapters if each.name == adapter)


@dataclass(frozen=True)
class PoolSnapshot:
    """All that a front end needs in order to serve."""

    info: PoolInfo
    engines: int
    roster: Roster
