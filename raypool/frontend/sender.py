"""Keeps the clients of a pool with several API keys from learning what the others have sent."""

from collections.abc import Collection

from raypool.frontend.item_files import ItemFiles
from raypool.frontend.pool_client import PoolClient
from raypool.protocol.media import Encoded, Key, Need, Tensors
from raypool.router.client import not_cached
from raypool.router.records import ClientRecords


class Sender:
    """The client that sent one prompt's items, and its records in the router."""

    def __init__(self, pool: PoolClient, name: str) -> None:
        self._pool, self._name = pool, name
        self._copies: dict[Key, str] = {}
        """The ids of the objects that held each item's embeddings."""

    async def check(self, files: ItemFiles) -> None:
        """Refuse a key whose file this client never sent, with the error for an uncached key."""
        alone = [key for key, each in files.by_key.items() if each.file is None]
        if unknown := await self._pool.router.unknown_to(self._name, alone):
            raise files.about(unknown[0], not_cached())

    async def note_sent(self, files: ItemFiles, need: Need) -> None:
        sent = {key: each.file for key, each in files.by_key.items() if each.file is not None}
        # A client that was told to resend must be recorded again, as the router forgot it.
        may_skip = need == "layout" and not any(isinstance(f, Tensors) for f in sent.values())
        await self._pool.router.note_sender(self._name, [*sent], may_skip)

    def note_used(self, key: Key, item: Encoded) -> None:
        self._copies[key] = "".join(piece.hex() for piece in item.rows)

    async def known(self) -> Collection[Key]:
        """Of the items that were used, those whose embeddings this client already knew of."""
        return await self._pool.ask_router(ClientRecords.note_copies, self._name, self._copies)
