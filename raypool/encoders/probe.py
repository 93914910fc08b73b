"""Measures a built backend, so that a pool can tell whether stored embeddings match its own.

The probes are the files in `raypool/media/probes`. Stored embeddings record what earlier releases
computed from the probes, so neither the probe files nor the arithmetic here may ever change.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from typing import Any

import numpy as np
import torch

from raypool.encoders.base import EncoderBackend, Preprocessed
from raypool.errors import describe
from raypool.media.decode import Media
from raypool.protocol.keys import fingerprint
from raypool.protocol.media import Modality, Options
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Measurement, Probe

logger = logging.getLogger(__name__)
_FILES: dict[Modality, str] = {"image": "image.jpg", "video": "video.mp4", "audio": "audio.flac"}
_SKETCH_SIZE = 128
_VALUES_AT_ONCE = 1 << 18
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)
_ABOUT_MEDIA = re.compile("image|video|audio|vision|visual|patch|projector|mm_|downsample|scale_f")
_ABOUT_SAVING = re.compile(r"\._|dtype$|transformers_version$|processor_class$|auto_map")


def measure(backend: EncoderBackend, resolved: ResolvedModel) -> Measurement:
    weights = backend.tower_weights()
    probes = {modality: _probe(backend, resolved, modality) for modality in resolved.max_items}
    return Measurement(
        tower=None if weights is None else values_checksum(weights),
        model_settings={
            name: value
            for name, value in _flattened(backend.model_settings())
            if _ABOUT_MEDIA.search(name) and not _ABOUT_SAVING.search(name)
        },
        probes={modality: probe for modality, probe in probes.items() if probe},
    )


def probe_file(modality: Modality) -> bytes:
    return (files("raypool.media") / "probes" / _FILES[modality]).read_bytes()


def values_checksum(tensors: Iterable[torch.Tensor]) -> str:
    """A checksum of the tensors' values, whatever their names, order, shapes and padding.

    vLLM fuses, transposes and pads the same weights differently on each device and in each
    release. So each value is hashed alone, zero hashes to zero, and the hashes are summed. The
    probes notice values that have only changed places.
    """
    total = 0
    for tensor in tensors:
        for piece in tensor.detach().reshape(-1).split(_VALUES_AT_ONCE):
            values = piece.cpu()
            values = values.float().view(torch.int32) if values.is_floating_point() else values
            words = values.numpy().astype(np.uint64)
            for mixer in _MIXERS:
                words *= mixer
                words ^= words >> np.uint64(29)
            total += int(words.sum())
    return f"{total % 2**64:016x}"


def sketch(rows: torch.Tensor) -> list[float]:
    """Reduce embeddings to a few sums of their values, with fixed random signs.

    The distance between two sketches is that between their embeddings, to within about a tenth.
    """
    values = rows.float().numpy().astype(np.float64).reshape(-1)
    values = np.pad(values, (0, -len(values) % _SKETCH_SIZE))
    # NumPy does not promise the same random numbers in its next release, and a hash does.
    random = np.frombuffer(hashlib.shake_128(b"raypool").digest(len(values)), np.uint8)
    sums = np.where(random & 1, values, -values).reshape(-1, _SKETCH_SIZE).sum(0)
    return [float(f"{each:.6g}") for each in sums]


def _probe(backend: EncoderBackend, resolved: ResolvedModel, modality: Modality) -> Probe | None:
    """Encode the probe as a request's item would be. `None` if the backend cannot read it."""
    media = Media.of(probe_file(modality), resolved.config, modality, Options())
    made = None
    try:
        made = backend.preprocess(media)
        rows = _encode(backend, made)
    except Exception as error:
        # A user's backend may take any kind of file, and may reject the probe in either step. But
        # the model's own tower must be able to encode what its processor has made.
        if made is not None and backend.uses_model_processor:
            raise
        logger.info("The backend does not take the %s probe: %s", modality, describe(error))
        return None
    tokens = [*map(int, backend.span_tokens(made.layout))]
    layout = fingerprint({"shape": [*rows.shape], "tokens": tokens, "grid": made.grid})
    return Probe(layout, sketch(rows))


@torch.inference_mode()
def _encode(backend: EncoderBackend, made: Preprocessed) -> torch.Tensor:
    pieces = []
    for item in backend.unpack_items(backend.pack_item(made.item, made.cost).pieces):
        (piece,) = backend.forward_batch([item], None)
        pieces.append(piece.to("cpu", copy=True))
    return torch.cat(pieces)


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under its dotted name, with the value that it has after a trip through JSON."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", json.loads(json.dumps(value, default=str))
