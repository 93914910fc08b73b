"""The records with which a pool tells whether stored embeddings are ones that it would make."""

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
