"""Which client has sent which item, so that the shared cache tells none about another."""

from raypool.lru import Ledger
from raypool.protocol.keys import digest
from raypool.types import Key

OPERATOR = ""
"""The sender for a program that holds the pool itself, and so needs no API key."""
_MAX_RECORDS = 400_000


def sender_of(api_key: str | None) -> str:
    """A name for the holder of this key. The key itself stays in the front end."""
    return OPERATOR if api_key is None else digest(b"sender", api_key.encode())


class Senders:
    """A bounded record. A sender that it has forgotten must send the item again.

    What the operator has sent or preloaded is open to every client.
    """

    def __init__(self) -> None:
        self.preloaded: set[Key] = set()
        self._records = Ledger[bool](_MAX_RECORDS)

    def note(self, sender: str, key: Key, copy: str = "") -> None:
        """`copy` names one set of the item's embeddings, which an eviction or a reset ends."""
        self._records.put(_record(sender, key, copy), True, 1)

    def knows(self, sender: str, key: Key, copy: str = "") -> bool:
        """Whether this sender may learn that the pool has the item, or that copy of it."""
        if sender == OPERATOR or key in self.preloaded:
            return True
        return any(self._records.use(_record(each, key, copy)) for each in (sender, OPERATOR))


def _record(*fields: str) -> str:
    return digest(*(field.encode(errors="surrogatepass") for field in fields))
