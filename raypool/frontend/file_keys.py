"""Gives each file its key: the pool's own, or the one under which the file was preloaded."""

import threading
from functools import cached_property

from raypool.encoders.vllm.processor.clips import ClipProcessor
from raypool.lru import LruCache
from raypool.media.decode import Media, key_of
from raypool.protocol.media import SMALL_BYTES, Key, Modality, Options
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Preloaded
from raypool.vllm_compat.args import model_config

_SEARCH_BYTES = 1 << 30
"""The most bytes hashed for one clip. Stored format 2 has thousands of fingerprints to try."""
_MIN_TRIES = 16
_REMEMBERED_FILES = 1 << 16


class FileKeys:
    """Computes files' keys, and finds items preloaded from an older release or another checkpoint.

    A stored key cannot be translated without its file. So a file is also hashed under the stored
    fingerprints, and keeps the stored key if that key was preloaded. This class is thread-safe.

    Older releases decoded clips as stock vLLM does. Such a clip keeps its stored key only if stock
    vLLM decodes it correctly, so the embeddings of a misread file are never served.
    """

    def __init__(self, resolved: ResolvedModel, preloaded: Preloaded) -> None:
        self._resolved, self._stored = resolved, preloaded.keys
        self._fingerprints = dict(preloaded.fingerprints)
        self._searched = LruCache[Key](_REMEMBERED_FILES)
        """The result of each search, by the file's own key."""
        self._lock, self._checking = threading.Lock(), threading.Lock()

    def is_quick(self, file: bytes, modality: Modality) -> bool:
        """Whether `key` is fast enough for the event loop. It may have to decode a stored clip."""
        others = len(self._fingerprints.get(modality, ()))
        return len(file) * (1 + others) < SMALL_BYTES and (modality == "image" or not others)

    def key(self, file: bytes, modality: Modality) -> Key:
        own = key_of(self._resolved.fingerprint_for(modality), file, modality)
        if own in self._stored or modality not in self._fingerprints:
            return own
        with self._lock:
            found = self._searched.use(own)
        if found is None:
            found = self._search(file, modality) or own
            with self._lock:
                self._searched.put(own, found, 1)
        return found

    def _search(self, file: bytes, modality: Modality) -> Key | None:
        fingerprints = self._fingerprints[modality]
        for fingerprint in fingerprints[: max(_MIN_TRIES, _SEARCH_BYTES // max(1, len(file)))]:
            if (key := key_of(fingerprint, file, modality)) in self._stored:
                if modality != "image":  # try it first next time: a folder's clips share decoders
                    others = (each for each in fingerprints if each != fingerprint)
                    self._fingerprints[modality] = (fingerprint, *others)
                return key if self._is_still_valid(fingerprint, file, modality) else None
        return None

    def _is_still_valid(self, fingerprint: str, file: bytes, modality: Modality) -> bool:
        if fingerprint.endswith(self._resolved.decoders.get(modality, "")):
            return True
        with self._checking:  # one clip at a time, as in a preprocessor
            media = Media.of(file, self._resolved.config, modality, Options())
            return self._clips.stock_reads(media)

    @cached_property
    def _clips(self) -> ClipProcessor:
        config = self._resolved.config
        return ClipProcessor(model_config(config), config.media)
