"""The rows that the pool has: of whole images, and of the tiles that other images are made of."""

from raypool.lru import Ledger, entry_bytes
from raypool.types import Encoded, Key

_BYTES_PER_TILE = 128


class RowsCache:
    """A tiled image's entry holds its tiles' refs, and only the tiles' entries count their bytes.

    It is always used just before them, so it is evicted first and keeps none of them over budget.
    """

    def __init__(self, max_bytes: int) -> None:
        self.ledger = Ledger[Encoded](max_bytes)

    def use(self, key: Key) -> Encoded | None:
        if entry := self.ledger.use(key):
            for tile in entry.tiles:
                self.ledger.use(tile)
        return entry

    def put(self, piece: Encoded, nbytes: int, is_tile: bool = False) -> None:
        self.ledger.put(piece.key, piece, entry_bytes(piece.layout, nbytes), is_part=is_tile)

    def put_tiled(self, image: Encoded) -> None:
        """Only while every one of its tiles is cached."""
        for tile in image.tiles:
            self.ledger.use(tile)
        self.put(image, _BYTES_PER_TILE * len(image.tiles))
        cached = (self.ledger.use(tile) for tile in image.tiles)
        if not all(
            tile and tile.rows == (ref,) for tile, ref in zip(cached, image.rows, strict=True)
        ):
            self.ledger.discard(image.key)
