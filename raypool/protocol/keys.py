"""An item's key: the hash of its file and of everything else that determines its embeddings."""

import json
from collections.abc import Mapping, Sequence

from blake3 import blake3

from raypool.protocol.media import Key, Modality, Options
from raypool.protocol.stored import Identity
from raypool.protocol.training import Adapter

FINGERPRINT_PREFIX = "3-"
"""The stored format that introduced today's formula for an encoder's fingerprint."""
MIN_UUID_LENGTH = 22
"""The length of 128 random bits in base64."""
_ADAPTED = "adapted:"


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


def encoder_fingerprint(identity: Identity) -> str:
    """Hash the checkpoint and the settings. A library's upgrade does not change the result."""
    named = {"checkpoint": identity.checkpoint, "settings": identity.settings}
    return FINGERPRINT_PREFIX + fingerprint(named)


def file_key(encoder_fingerprint: str, file: bytes, modality: Modality = "image") -> Key:
    """Hash the file's bytes, not its pixels, so that a cache hit needs no decoding."""
    # An image's key leaves the modality out, to match the keys in stored embeddings.
    tag = () if modality == "image" else (modality.encode(),)
    return digest(encoder_fingerprint.encode(), file, *tag)


def key_with_options(key: Key, options: Options) -> Key:
    """Add a request's options to a key, so that another size or background is another entry."""
    if not (options.processor or options.decoding):
        return key
    settings = fingerprint({"processor": options.processor, "decoding": options.decoding})
    return digest(b"options", key.encode(), settings.encode())


def crowded_key(key: Key) -> Key:
    """The key of an image that the model processes otherwise, as its prompt has many images."""
    return digest(b"crowded", key.encode())


def adapted_key(key: Key, adapter: Adapter) -> Key:
    """An engine's key for an item's embeddings under one load of an adapter of the tower."""
    return _ADAPTED + digest(key.encode(), adapter.digest.encode(), str(adapter.id).encode())


def is_adapted(key: Key) -> bool:
    return key.startswith(_ADAPTED)


def first_page_key(document: Key, dpi: int, max_pixels: int) -> Key:
    """Hash the document's key and the resolution, so that a cache hit needs no page drawn."""
    return digest(b"first page", document.encode(), json.dumps([dpi, max_pixels]).encode())


def later_page_key(first_page: Key, number: int) -> Key:
    return digest(b"later page", first_page.encode(), str(number).encode())


def tile_key(encoder_fingerprint: str, pixels_hash: str) -> Key:
    return digest(b"tile", encoder_fingerprint.encode(), pixels_hash.encode())


def is_private_name(uuid: str, api_key: str | None, cache_salt: str | None) -> bool:
    """Whether another client is unlikely to choose the same uuid, or to guess it."""
    return bool(api_key or cache_salt) or len(uuid) >= MIN_UUID_LENGTH


def scoped_name(
    uuid: str, api_key: str | None, cache_salt: str | None, modality: Modality = "image"
) -> str:
    """The pool's name for a client's uuid, scoped by the API key and the cache salt.

    A client with another key or salt can neither read the entry nor overwrite it.
    """
    return digest(json.dumps([uuid, api_key, cache_salt, modality]).encode())


def tensors_key(encoder_fingerprint: str, data: str, span: Sequence[int]) -> Key:
    """The key of tensors that a client supplied.

    It covers the span too, because the span is the client's claim of how many embedding tokens the
    tensors give.
    """
    text = data.encode(errors="surrogatepass")
    return digest(encoder_fingerprint.encode(), text, json.dumps([*span]).encode())
