"""What clients have sent: the files that they gave a uuid, and which client sent which item."""

from raypool.errors import BadRequestError
from raypool.lru import LruCache
from raypool.protocol.keys import digest
from raypool.protocol.media import Key, KeyedFile

_MAX_NAMES = 200_000
_OVERHEAD_BYTES = 1024
_DISPUTED = ""

OPERATOR = ""
"""The sender for a program that owns the pool, and so needs no API key."""
_MAX_RECORDS = 400_000


class NamedFiles:
    """The files that clients sent with a uuid, by the uuid's scoped name.

    A name maps to a key, and is never used as a key. Names for the same file share its bytes.
    """

    def __init__(self, max_bytes: int) -> None:
        self._keys = LruCache[Key](_MAX_NAMES)
        self.files = LruCache[KeyedFile](max_bytes)

    def note(self, name: str, key: Key) -> None:
        """Map a name to a key. A name that has come with two different files maps to neither."""
        self._keys.put(name, key if self._keys.peek(name) in (None, key) else _DISPUTED, 1)

    def wants(self, key: Key, nbytes: int) -> bool:
        """Whether this file is not cached yet, and is small enough to cache."""
        return self.files.use(key) is None and nbytes + _OVERHEAD_BYTES <= self.files.max_bytes

    def keep(self, file: KeyedFile) -> None:
        self.files.put(file.key, file, file.nbytes + _OVERHEAD_BYTES)

    def find(self, name: str) -> KeyedFile | BadRequestError:
        if (key := self._keys.use(name)) == _DISPUTED:
            return BadRequestError("its uuid has come with two different files; send the content")
        file = key and self.files.use(key)
        return file or BadRequestError("the pool has no file under its uuid; send the content")

    def clear(self) -> None:
        self._keys.clear()
        self.files.clear()


def sender_of(api_key: str | None) -> str:
    """The sender's name for an API key. It is a hash, so the key stays in the front end."""
    return OPERATOR if api_key is None else digest(b"sender", api_key.encode())


class Senders:
    """Records which client has sent which item.

    The record is bounded, and a client whose entry was evicted must send the item again. What the
    operator has sent or preloaded is open to every client.
    """

    def __init__(self) -> None:
        self.preloaded: set[Key] = set()
        self._records = LruCache[bool](_MAX_RECORDS)

    def note(self, sender: str, key: Key, copy: str = "") -> None:
        """Record that the sender has sent the item, or has been given one copy of its embeddings.

        `copy` identifies one set of the embeddings, which lasts until an eviction or a reset.
        """
        self._records.put(_record(sender, key, copy), True, 1)

    def knows(self, sender: str, key: Key, copy: str = "") -> bool:
        """Whether this sender may learn that the pool has the item, or that copy of it."""
        if sender == OPERATOR or key in self.preloaded:
            return True
        return any(self._records.use(_record(each, key, copy)) for each in (sender, OPERATOR))


def _record(*fields: str) -> str:
    return digest(*(field.encode(errors="surrogatepass") for field in fields))
