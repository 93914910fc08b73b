"""What tile reuse must do, on any family that has it."""

from io import BytesIO

from PIL import Image

from tests.support.prompts import GREEDY, assert_same, assert_same_check_fails, encode, user


def retouched(file):
    """With a mark in its left half, far from any other tile."""
    image = Image.open(BytesIO(file))
    left, top = image.width // 16, image.height // 4
    image.paste("black", (left, top, 4 * left, 3 * top))
    return encode(image)


def assert_tiles_are_reused(chat, stock, rows_encoded, file, tile_rows):
    """`file` is two tiles wide and one high, so with its thumbnail it has three."""

    def ask(file):
        before, messages = rows_encoded(), [user(file, "What is this?")]
        answer = chat(messages, **GREEDY)
        assert_same(answer, stock(messages))
        return answer, (rows_encoded() - before) // tile_rows

    (first, _), (changed, tiles) = ask(file), ask(retouched(file))
    assert tiles == 2
    assert_same_check_fails(changed, first)
    assert ask(encode(Image.new("RGB", Image.open(BytesIO(file)).size, "teal")))[1] == 1
