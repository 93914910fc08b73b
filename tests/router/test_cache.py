from hypothesis import given
from hypothesis import strategies as st

from raypool.protocol.media import Encoded, Layout
from raypool.router.store import RowsCache

TILE_BYTES = 10_000


@given(st.integers(0, 8), st.lists(st.text("abcdefgh", min_size=2, max_size=4), max_size=30))
def test_no_tiled_image_outlives_a_tile_of_its_own(room, images):
    cache = RowsCache(room * TILE_BYTES)
    for number, name in enumerate(images):
        if not cache.use(name):
            refs = []
            for tile in name:
                if not (piece := cache.use(tile)):
                    piece = Encoded(tile, Layout(1), (f"{tile} {number}",))
                    cache.put(piece, TILE_BYTES, is_tile=True)
                refs += piece.rows
            cache.put_tiled(Encoded(name, Layout(len(name)), tuple(refs), tuple(name)))
        held = [image for name in set(images) if (image := cache.lru.peek(name))]
        assert len(cache.lru) == len(held)
        for image in held:
            assert tuple(cache.lru.peek(tile).rows[0] for tile in image.tiles) == image.rows
