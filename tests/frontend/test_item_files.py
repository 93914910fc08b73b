"""An image's key tells whether its prompt has a crowd of images, and nothing more about it."""

from raypool.frontend.item_files import ItemFiles
from raypool.frontend.uuids import Uuids
from raypool.protocol.media import KeyedFile, Tensors

IMAGE, DOCUMENT = KeyedFile("image", b"1"), KeyedFile("document", b"2", page=1)


async def found(*files, pages=(), crowd_size=3):
    items = ItemFiles(Uuids([None] * len(files), files), {}, crowd_size=crowd_size)
    await items.find(None)
    items.count_pages(pages)
    return await items.find(None)


async def test_an_image_has_one_key_below_the_crowd_size_and_another_from_there():
    one, two, three, four = [(await found(*[IMAGE] * count))[0] for count in (1, 2, 3, 4)]
    assert one == two == IMAGE
    assert three == four and three.key != IMAGE.key and three.options.among == 3


async def test_the_keys_of_other_models_do_not_depend_on_the_prompt():
    files = await found(*[IMAGE] * 5, DOCUMENT, pages=[1], crowd_size=None)
    assert files == [*[IMAGE] * 5, DOCUMENT]


async def test_each_page_counts_as_an_image():
    assert await found(IMAGE, DOCUMENT, pages=[1]) == [IMAGE, DOCUMENT]
    files = await found(IMAGE, DOCUMENT, pages=[2])
    assert [file.options.among for file in files] == [3] * 3 == [len({f.key for f in files})] * 3


async def test_processed_images_neither_count_nor_change():
    processed = [KeyedFile("cached", None), KeyedFile("tensors", Tensors("", ()))]
    assert await found(*processed, IMAGE) == [*processed, IMAGE]
    assert (await found(*processed, IMAGE, IMAGE, IMAGE))[:2] == processed
