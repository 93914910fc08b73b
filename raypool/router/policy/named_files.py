"""The files that clients have given a uuid, so that they need not send them again."""

from raypool.errors import BadRequestError
from raypool.lru import Ledger
from raypool.types import Key, Keyed

_MAX_NAMES = 200_000
_OVERHEAD_BYTES = 1024
_DISPUTED = ""


class NamedFiles:
    """A name leads to a key, and is never one. Names that share a file share its bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._keys = Ledger[Key](_MAX_NAMES)
        self.files = Ledger[Keyed](max_bytes)

    def note(self, name: str, key: Key) -> None:
        """The name came with this content. After a second content, it stands for neither."""
        self._keys.put(name, key if self._keys.peek(name) in (None, key) else _DISPUTED, 1)

    def wants(self, key: Key, nbytes: int) -> bool:
        """Whether it lacks this file and has room for it."""
        return self.files.use(key) is None and nbytes + _OVERHEAD_BYTES <= self.files.max_bytes

    def keep(self, file: Keyed) -> None:
        self.files.put(file.key, file, file.nbytes + _OVERHEAD_BYTES)

    def find(self, name: str) -> Keyed | BadRequestError:
        if (key := self._keys.use(name)) == _DISPUTED:
            return BadRequestError("its uuid has come with two different files; send the content")
        file = key and self.files.use(key)
        return file or BadRequestError("the pool has no file under its uuid; send the content")

    def clear(self) -> None:
        self._keys.clear()
        self.files.clear()
