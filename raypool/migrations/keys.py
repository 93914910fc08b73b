"""Finds the preloaded items that another release or checkpoint stored under other keys.

A stored key cannot be translated when its folder is loaded, because the folder does not hold the
file. So the search waits until a request brings the file. A pool that has preloaded no such folder
never searches.
"""

import threading
from collections.abc import Callable, Iterable, Mapping

from raypool.lru import LruCache
from raypool.migrations.fingerprints import decoder_hashes, is_old_fingerprint
from raypool.protocol.keys import fingerprint
from raypool.protocol.media import Key, Modality
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Preloaded

_SEARCH_BYTES = 1 << 30
"""The most bytes hashed for one clip. Stored format 2 has thousands of fingerprints to try."""
_MIN_TRIES = 16
_REMEMBERED_FILES = 1 << 16


def find_preloaded(
    stored_fingerprints: Iterable[str], keys: Mapping[Key, Modality], resolved: ResolvedModel
) -> Preloaded:
    """List the preloaded keys that may not be the pool's own, and the fingerprints to try."""
    stored = sorted({*stored_fingerprints})
    others = [each for each in stored if each != resolved.fingerprint]
    old = [*filter(is_old_fingerprint, others)]
    fingerprints = {}
    for modality in {*keys.values()}:
        tries = [resolved.fingerprint_for(modality, each) for each in others]
        if modality != "image":  # a folder does not say whether vLLM's decoders read its clips
            by_stock = fingerprint(resolved.identity.clip_settings[modality])
            guesses = decoder_hashes(resolved) if old else ()
            tries += [each + by_stock for each in stored]
            tries += [each + guess for guess in guesses for each in old]
        if tries:
            fingerprints[modality] = (*tries,)
    searched = (key for key, modality in keys.items() if modality in fingerprints)
    return Preloaded(frozenset(searched), fingerprints)


class KeySearch:
    """Hashes a file under the stored fingerprints, until it finds a key that was preloaded.

    Older releases decoded clips as stock vLLM does. Such a clip keeps its stored key only if stock
    vLLM decodes it correctly, so the embeddings of a misread file are never served.

    This class is thread-safe.
    """

    def __init__(
        self,
        resolved: ResolvedModel,
        preloaded: Preloaded,
        key_of: Callable[[str, bytes, Modality], Key],
        stock_reads: Callable[[bytes, Modality], bool],
    ) -> None:
        """`key_of` hashes a file under a fingerprint. `stock_reads` judges a clip by decoding."""
        self._decoders, self._stored = resolved.decoders, preloaded.keys
        self._key_of, self._stock_reads = key_of, stock_reads
        self._fingerprints = dict(preloaded.fingerprints)
        self._searched = LruCache[Key](_REMEMBERED_FILES)
        """The result of each search, by the file's own key."""
        self._lock, self._decoding = threading.Lock(), threading.Lock()

    def is_needed(self, modality: Modality) -> bool:
        return modality in self._fingerprints

    def find(self, own: Key, file: bytes, modality: Modality) -> Key:
        """Return the file's stored key if it has one, or else the pool's `own` key for it."""
        if own in self._stored:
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
        for tried in fingerprints[: max(_MIN_TRIES, _SEARCH_BYTES // max(1, len(file)))]:
            if (key := self._key_of(tried, file, modality)) in self._stored:
                if modality != "image":  # try it first next time: a folder's clips share decoders
                    others = (each for each in fingerprints if each != tried)
                    self._fingerprints[modality] = (tried, *others)
                return key if self._is_still_valid(tried, file, modality) else None
        return None

    def _is_still_valid(self, stored_fingerprint: str, file: bytes, modality: Modality) -> bool:
        if stored_fingerprint.endswith(self._decoders.get(modality, "")):
            return True
        with self._decoding:  # one clip at a time, as in a preprocessor
            return self._stock_reads(file, modality)
