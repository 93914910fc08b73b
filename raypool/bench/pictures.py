"""Generates seeded images for the benchmarks, mostly as `data:` URIs."""

import asyncio
import random
from functools import cache
from io import BytesIO

import pybase64
from PIL import Image, ImageDraw

from raypool.media.samples import png


def _uri(image: Image.Image) -> str:
    return f"data:image/png;base64,{pybase64.b64encode_as_string(png(image))}"


def photo(seed: str) -> str:
    return _uri(scene(seed, (512, 384)))


def scene(seed: str, size: tuple[int, int]) -> Image.Image:
    chance = random.Random(seed)
    image = Image.new("RGB", size, tuple(chance.choices(range(256), k=3)))
    for _ in range(6):
        x, y = (chance.randrange(side - 128) for side in size)
        colour = tuple(chance.choices(range(256), k=3))
        ImageDraw.Draw(image).ellipse((x, y, x + 128, y + 128), colour)
    return image


def screenshot(change: str) -> str:
    return _uri(_with_field(change))


def jpeg_screenshot(change: str) -> str:
    _with_field(change).save(file := BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{pybase64.b64encode_as_string(file.getvalue())}"


async def jpeg_screenshots(name: str, number: int) -> list[str]:
    """Make screenshots on a thread, so that the client notices if a server closes a connection."""
    return await asyncio.to_thread(list, (jpeg_screenshot(f"{name} {n}") for n in range(number)))


def marked_jpeg(mark: bytes) -> bytes:
    """A fixed screenshot with `mark` appended, which gives the file a new key at no cost."""
    return _jpeg() + mark


@cache
def _jpeg() -> bytes:
    _page().save(file := BytesIO(), "JPEG")
    return file.getvalue()


def _with_field(text: str) -> Image.Image:
    draw = ImageDraw.Draw(image := _page().copy())
    draw.rectangle((600, 500, 800, 540), "lightyellow", "black")
    draw.text((610, 510), text, "black", font_size=16)
    return image


@cache
def _page() -> Image.Image:
    """A 1080p page that is covered in random text, so that no two tiles are equal."""
    chance, image = random.Random(0), Image.new("RGB", (1920, 1080), "white")
    draw = ImageDraw.Draw(image)
    for top in range(10, 1080, 24):
        line = "".join(chance.choices("etaoinshrdlu   ", k=300))
        draw.text((10, top), line, "black", font_size=16)
    return image
