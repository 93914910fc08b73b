"""Generates a sample image, video and audio clip, and encodes an image as a PNG."""

import wave
from io import BytesIO

import numpy as np
import pybase64
from PIL import Image


def noise(size: tuple[int, int]) -> Image.Image:
    """An image of random pixels, seeded by its size. Noise reveals any mix-up of positions."""
    width, height = size
    pixels = np.random.default_rng(size).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def png(image: Image.Image) -> bytes:
    image.save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def frames_uri(size: tuple[int, int], count: int) -> str:
    """A sample video, as a `data:` URI that holds vLLM's list of frames."""
    frames = (png(noise(size).rotate(360 * n / count)) for n in range(count))
    return f"data:video/jpeg;base64,{','.join(map(pybase64.b64encode_as_string, frames))}"


def wav(seconds: float, rate: int = 16_000) -> bytes:
    """A WAV file of a rising tone."""
    times = np.arange(int(seconds * rate)) / rate
    samples = 8000 * np.sin(2 * np.pi * (200 + 1000 * times / seconds) * times)
    with wave.open(file := BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()
