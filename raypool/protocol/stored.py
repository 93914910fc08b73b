"""The records by which a pool checks that stored embeddings match what its own encoder makes."""

from dataclasses import dataclass, field
from typing import Any

from raypool.protocol.media import Key, Modality


@dataclass(frozen=True)
class Identity:
    """What decides an item's embeddings, as far as that is known before any weights are loaded."""

    checkpoint: str = ""
    """A hash of the whole model's revision or files, and of the arguments that load them."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The dtype, and the settings of the backend, the processor and the image decoder."""
    clip_settings: dict[Modality, dict[str, Any]] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    """The libraries' versions. No key includes them."""


@dataclass(frozen=True)
class Probe:
    """A summary of an encoder's output for one fixed file."""

    layout: str
    """A hash of the file's tokens and of the shape of its embeddings."""
    sketch: list[float]
    """A random projection of the file's embeddings."""


@dataclass(frozen=True)
class Measurement:
    """What an encoder finds out about itself once it has loaded its tower."""

    tower: str | None
    """The checksum of the tower's weights, or `None` if the backend does not expose them."""
    model_settings: dict[str, Any]
    """What the checkpoint's own files say about its towers and processors, by dotted name."""
    probes: dict[Modality, Probe]


@dataclass(frozen=True)
class Preloaded:
    """The preloaded items that may be stored under other keys than the pool would give them."""

    keys: frozenset[Key] = frozenset()
    fingerprints: dict[Modality, tuple[str, ...]] = field(default_factory=dict)
    """The fingerprints, other than the pool's, that these keys may include. The likeliest is
    first."""
