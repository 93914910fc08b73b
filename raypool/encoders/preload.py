"""Reads the output of `raypool embed` back into layouts and rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from raypool.encoders.base import EncoderBackend
from raypool.errors import ConfigError
from raypool.media.rows import to_rows
from raypool.storage.files import Location
from raypool.storage.formats import embedding_files, read_embeddings
from raypool.types import Key, Layout, Resolved, Rows


def find_stored(resolved: Resolved) -> tuple[Resolved, list[Location]]:
    """A key cannot be translated without its file, so the pool takes on the stored fingerprint."""
    found: dict[Location, str] = {}
    for name in resolved.config.cache.preload:
        found |= embedding_files(name, resolved.fingerprint, resolved.alias)
    if older := [file for file, made_by in found.items() if made_by != resolved.fingerprint]:
        if len(older) < len(found):
            raise ConfigError(
                f"cache.preload: {older[0].parent} has the keys of format 1, and others have newer "
                "ones; run `raypool embed` again for it, into a new folder"
            )
        resolved = replace(resolved, fingerprint=found[older[0]], alias=resolved.fingerprint)
    return resolved, [*found]


def stored_images(
    files: Sequence[Location], backend: EncoderBackend, resolved: Resolved, width: int
) -> Iterator[tuple[Key, Layout, Rows]]:
    config = resolved.config
    for file in files:
        try:
            for key, stored, values in read_embeddings(file):
                layout, rows = backend.restore_layout(stored), torch.tensor(values)
                if rows.shape != (layout.cost, width) or not rows.isfinite().all():
                    raise ValueError(f"the rows of {key} do not fit their layout")
                yield key, layout, to_rows(rows.to(getattr(torch, config.engine.args["dtype"])))
        except (OSError, ValueError) as error:
            raise ConfigError(f"cache.preload: {file} is damaged: {error}") from None
