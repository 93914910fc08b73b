"""Gives each file its key: the pool's own, or the one under which the file was preloaded."""

from functools import cached_property

from raypool.encoders.vllm.processor.clips import ClipProcessor
from raypool.media.decode import Media, key_of
from raypool.migrations.keys import KeySearch
from raypool.protocol.media import SMALL_BYTES, Key, Modality, Options
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Preloaded
from raypool.vllm_compat.args import model_config


class FileKeys:
    """Computes the keys of a front end's files. This class is thread-safe."""

    def __init__(self, resolved: ResolvedModel, preloaded: Preloaded) -> None:
        self._resolved = resolved
        self._search = KeySearch(resolved, preloaded, key_of, self._stock_reads)

    def is_quick(self, file: bytes, modality: Modality) -> bool:
        """Whether `key` is fast enough for the event loop."""
        return len(file) < SMALL_BYTES and not self._search.is_needed(modality)

    def key(self, file: bytes, modality: Modality) -> Key:
        own = key_of(self._resolved.fingerprint_for(modality), file, modality)
        return self._search.find(own, file, modality) if self._search.is_needed(modality) else own

    def _stock_reads(self, file: bytes, modality: Modality) -> bool:
        return self._clips.stock_reads(Media.of(file, self._resolved.config, modality, Options()))

    @cached_property
    def _clips(self) -> ClipProcessor:
        config = self._resolved.config
        return ClipProcessor(model_config(config), config.media)
