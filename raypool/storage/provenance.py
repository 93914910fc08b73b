"""Decides whether stored embeddings are the ones that a pool would make itself.

The settings must be equal. If the checkpoint and the libraries are the same too, that is enough.
Otherwise an encoder measures itself, and what it finds must agree with what was stored.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from math import dist, hypot
from typing import Any

from raypool.errors import ConfigError
from raypool.migrations.fingerprints import old_differences
from raypool.protocol.media import Modality
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Identity, Measurement, Probe

_FLOAT32_TOLERANCE = 5e-3
"""The limit on a probe's relative error. It allows for a GPU's convolutions, which keep 10 bits."""
_16_BIT_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Provenance:
    """What a file of embeddings records of the encoder that wrote it."""

    identity: Identity
    measurement: Measurement

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @lru_cache(16)  # the files of a folder then share one object
    def load(text: str) -> "Provenance":
        fields = json.loads(text)
        measured = fields["measurement"]
        probes = {modality: Probe(**probe) for modality, probe in measured["probes"].items()}
        measurement = Measurement(**measured | {"probes": probes})
        return Provenance(Identity(**fields["identity"]), measurement)


@dataclass(frozen=True)
class StoredFile:
    """One Parquet file of embeddings, as its footer describes it."""

    name: str
    fingerprint: str
    """The fingerprint that its keys include."""
    provenance: Provenance | None = None
    """`None` in formats 1 and 2, which recorded only the fingerprint."""
    modalities: tuple[Modality, ...] = ()


def check_settings(files: Iterable[StoredFile], resolved: ResolvedModel) -> None:
    """Raise if a file was made with other settings than the pool's. This needs no encoder."""
    recognised = set[str]()
    for file in files:
        if file.provenance:
            then, now = file.provenance.identity, resolved.identity
            _refuse_any(file, _differences(then.settings, now.settings))
            for modality in file.modalities:
                clips = then.clip_settings.get(modality, {}), now.clip_settings.get(modality, {})
                _refuse_any(file, _differences(*clips))
        elif file.fingerprint not in recognised:
            _refuse_any(file, old_differences(file.fingerprint, resolved))
            recognised.add(file.fingerprint)


def needs_measurement(file: StoredFile, resolved: ResolvedModel) -> bool:
    """Whether the file needs an encoder's measurement, as equal settings are not proof enough."""
    if file.provenance is None:
        return False
    then, now = file.provenance.identity, resolved.identity
    # Any other backend may load weights that neither the checkpoint nor its options identify.
    is_checkpoints_tower = resolved.config.encoder.backend == "vllm"
    is_same = (then.checkpoint, then.libraries) == (now.checkpoint, now.libraries)
    return not (is_same and is_checkpoints_tower)


def check_measurement(
    files: Iterable[StoredFile], resolved: ResolvedModel, now: Measurement
) -> None:
    """Raise if a file needs a measurement, and its stored measurement disagrees with the pool's."""
    for file in files:
        if file.provenance and needs_measurement(file, resolved):
            _refuse_any(file, _tower_differences(file.provenance, resolved, now))
            for modality in file.modalities:
                _refuse_any(file, _default_differences(file.provenance.measurement, now, modality))
                _refuse_any(file, _probe_differences(file.provenance, resolved, now, modality))


def _refuse_any(file: StoredFile, differences: Iterable[str]) -> None:
    if found := [*differences]:
        raise ConfigError(f"{file.name} was made by another encoder: {'; '.join(found[:5])}")


def _differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(then.keys() | now.keys()):
        if then.get(name) != now.get(name):
            yield f"{name} was {then.get(name)}, and is now {now.get(name)}"


def _tower_differences(
    stored: Provenance, resolved: ResolvedModel, now: Measurement
) -> Iterator[str]:
    then = stored.measurement
    if stored.identity.checkpoint == resolved.identity.checkpoint:
        # Another release of a library may hold more or fewer of the checkpoint's tensors.
        if stored.identity.libraries == resolved.identity.libraries and then.tower != now.tower:
            yield "the tower's weights differ"
    elif then.tower is None or now.tower is None:
        yield "the model's checkpoint differs, and this backend does not show its tower's weights"
    elif then.tower != now.tower:
        yield "the tower's weights differ"
    else:
        yield from _differences(then.model_settings, now.model_settings)


def _default_differences(then: Measurement, now: Measurement, modality: Modality) -> Iterator[str]:
    """Yield the processor's numeric settings that have changed.

    A library may change a default, such as a limit that a small probe never meets. It may also add,
    rename and restyle settings, so only the numbers that both measurements have are compared.
    """
    before, after = (
        {
            name: value
            for name, value in each.model_settings.items()
            if name.startswith(f"{modality}_processor.") and isinstance(value, int | float)
        }
        for each in (then, now)
    )
    return _differences(after | before, before | after)


def _probe_differences(
    stored: Provenance, resolved: ResolvedModel, now: Measurement, modality: Modality
) -> Iterator[str]:
    before, after = stored.measurement.probes.get(modality), now.probes.get(modality)
    # No probe is stored if the backend could not read its file. Equal settings must then suffice.
    if before is None:
        if stored.identity.checkpoint != resolved.identity.checkpoint:
            yield f"the model's checkpoint differs, and there is no stored {modality} probe"
        return
    if after is None:
        yield f"this pool cannot encode the {modality} probe, and may take no {modality} at all"
        return
    is_float32 = resolved.identity.settings["dtype"] == "float32"
    tolerance = _FLOAT32_TOLERANCE if is_float32 else _16_BIT_TOLERANCE
    error = dist(before.sketch, after.sketch) / max(hypot(*before.sketch), 1e-12)
    if before.layout != after.layout:
        yield f"the {modality} probe has other tokens, or another shape"
    elif not error <= tolerance:  # also true of NaN
        yield f"the {modality} probe's embeddings differ by {error:.2g} (limit {tolerance:g})"
    else:
        return
    yield from _differences(stored.identity.libraries, resolved.identity.libraries)
