"""Reads the output of `raypool embed` back into layouts and embeddings."""

from collections.abc import Iterator, Sequence

import torch

from raypool.encoders.base import EncoderBackend
from raypool.errors import ConfigError
from raypool.media.rows import to_rows
from raypool.protocol.media import Key, Layout, Rows
from raypool.protocol.pool import ResolvedModel
from raypool.storage.files import Location
from raypool.storage.formats import embedding_files, read_embeddings
from raypool.storage.provenance import StoredFile, check_settings
from raypool.vllm_compat.names import Flag


def find_stored(resolved: ResolvedModel) -> dict[Location, StoredFile]:
    """List the files of `cache.preload`. Raises if a file's settings differ from the pool's."""
    found: dict[Location, StoredFile] = {}
    for name in resolved.config.cache.preload:
        found |= embedding_files(name)
    try:
        check_settings(found.values(), resolved)
    except ConfigError as error:
        raise ConfigError(f"cache.preload: {error}") from None
    return found


def stored_images(
    files: Sequence[Location], backend: EncoderBackend, resolved: ResolvedModel, width: int
) -> Iterator[tuple[Key, Layout, Rows]]:
    config = resolved.config
    for file in files:
        try:
            for key, stored, values in read_embeddings(file):
                layout, rows = backend.restore_layout(stored), torch.tensor(values)
                if rows.shape != (layout.cost, width) or not rows.isfinite().all():
                    raise ValueError(f"the embeddings of {key} do not fit their layout")
                yield key, layout, to_rows(rows.to(getattr(torch, config.engine.args[Flag.DTYPE])))
        except (OSError, ValueError) as error:
            raise ConfigError(f"cache.preload: {file} is damaged: {error}") from None
