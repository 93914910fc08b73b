"""An image's key: the hash of its file and of everything that decides its rows."""

import json
from collections.abc import Mapping, Sequence

from blake3 import blake3

from raypool.types import Key


def digest(*fields: bytes) -> str:
    hasher = blake3()
    for field in fields:
        # The length keeps ("ab", "c") apart from ("a", "bc").
        hasher.update(len(field).to_bytes(8, "little"))
        hasher.update(field)
    return hasher.hexdigest()


def fingerprint(settings: Mapping[str, object]) -> str:
    """One hash for nested settings, whatever the order of their keys."""
    return digest(json.dumps(settings, sort_keys=True, default=repr).encode())


def image_key(encoder_fingerprint: str, file: bytes) -> Key:
    """Hashes the file, not its pixels, so that a hit needs no decode."""
    return digest(encoder_fingerprint.encode(), file)


def tensors_key(encoder_fingerprint: str, data: str, span: Sequence[int]) -> Key:
    """Covers the span too, since that is a client's word for how many rows the tensors give."""
    text = data.encode(errors="surrogatepass")
    return digest(encoder_fingerprint.encode(), text, json.dumps([*span]).encode())
