"""Inputs just below and just above the default of each limit on memory."""

import wave
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from uuid import uuid4

import av
import numpy as np
import pikepdf
from PIL import ExifTags, Image
from pybase64 import b64encode_as_string

from raypool.bench.pictures import jpeg_screenshot
from raypool.media.samples import png

_RENDER, _ENCODE = "/v1/chat/completions/render", "/v1/encode"
_MIB = 1 << 20


@dataclass(frozen=True)
class Trial:
    """One request, which each of `clients` sends at the same time."""

    limit: str
    input: str
    body: Callable[[], dict[str, Any]]
    route: str = "/tokenize"
    """The default route decodes and preprocesses the media, but runs no tower."""
    clients: int = 1


def picture_trials() -> Iterator[Trial]:
    """The trials with images, documents and videos, for the hollow model."""
    for side in (4_720, 4_740):
        yield Trial("max_image_size", f"a BMP of {side:,} squared", partial(_image, side, "BMP"))
    for side in (14_490, 14_500):
        yield Trial("max_image_pixels", f"a PNG of {side:,} squared", partial(_image, side, "PNG"))
    yield Trial("max_image_pixels", "14,490, with alpha and turned", _turned_image)
    for side in (10_100, 10_200):
        yield Trial(
            "max_image_memory", f"a WebP of {side:,} squared", partial(_image, side, "WEBP")
        )
    for count in (100, 101):
        yield Trial("max_pages", f"{count} small pages", partial(_document, count, 72))
    yield Trial("max_page_pixels", "3 pages of 100 inches", partial(_document, 3, 7200))
    for size in (400, 1100):
        body = partial(_document, 1, 72, size * 10**6)
        yield Trial("max_page_memory", f"a page that inflates to {size:,} MB", body)
    for height in (4352, 4368):
        yield Trial("max_frame_pixels", f"H.264 of 8,192 x {height:,}", partial(_video, height))
    for count in (2048, 2049):
        yield Trial("max_video_frames", f"{count:,} listed frames", partial(_frames, count, 64, 64))
    yield Trial("max_decoded_size", "87 listed 4K frames", partial(_frames, 87, 3840, 2160))
    for count in (20, 22):
        body = partial(_frames, count, 3840, 2176, keeps_size=True)
        yield Trial("max_decoded_size", f"{count} 4K frames at their full size", body)
    for count in (12, 13):
        body = partial(_rows_of, [(1920, 1080)] * count)
        yield Trial("max_response_size", f"the rows of {count} screenshots", body, _ENCODE)
    body = partial(_rows_of, [(8000 + n, 6000) for n in range(11)])
    yield Trial("max_response_size", "the rows of 11 photos of 48 megapixels", body, _ENCODE)
    body = partial(_rows_of, [(150 + n // 32, 150 + n % 32) for n in range(999)])
    yield Trial("max_response_size", "the rows of 999 thumbnails of as many sizes", body, _ENCODE)
    for seconds in (12, 600):
        body = partial(_rows_of_videos, 3, seconds)
        yield Trial(
            "max_response_size", f"the rows of 3 full-HD videos of {seconds} s", body, _ENCODE
        )
    body = partial(_chat, *(_part("image", jpeg_screenshot(str(n))) for n in range(65)))
    yield Trial("max_response_size", "a render of 65 screenshots", body, _RENDER)
    body = partial(_document, 70, 720)
    yield Trial("max_response_size", "a render of 70 pages", body, _RENDER)
    body = partial(_chat, *[_part("image", jpeg_screenshot(""))] * 6)
    yield Trial("max_response_size", "60 renders of 6 screenshots at once", body, _RENDER, 60)


def sound_trials(folder: Path) -> Iterator[Trial]:
    """The trials with audio, which also makes the largest files. The pool may read `folder`."""
    for rate, seconds in ((16_000, 2_010), (16_000, 2_020), (48_000, 1_800), (48_000, 1_810)):
        body = partial(_flac, seconds, rate)
        yield Trial("max_decoded_size", f"{seconds:,} s of FLAC at {rate:,} Hz", body)
    yield Trial("max_decoded_size", "5 hours of FLAC", partial(_flac, 5 * 3600, 16_000))
    for size in (1_020, 1_030):
        yield Trial("max_clip_size", f"a WAV of {size:,} MiB", partial(_wav_files, folder, 1, size))
    for size in (510, 515):
        yield Trial("max_total_size", f"2 WAVs of {size} MiB", partial(_wav_files, folder, 2, size))
    for size in (510, 515):
        yield Trial("max_body_size", f"a body of {size} MiB", partial(_wav_body, size))
    for count in (4, 5):
        body = partial(_wav_body, 510)
        yield Trial("max_pending_size", f"{count} bodies of 510 MiB at once", body, clients=count)


def _chat(*parts: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": [*parts]}]}


def _part(modality: str, url: str) -> dict[str, Any]:
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def _uri(file: BytesIO) -> str:
    return f"data:;base64,{b64encode_as_string(file.getvalue())}"


def _image(side: int, format: str, mode: str = "RGB", **options: Any) -> dict[str, Any]:
    quickly = {"compress_level": 1, "method": 0}
    Image.new(mode, (side, side), "teal").save(file := BytesIO(), format, **quickly, **options)
    return _chat(_part("image", _uri(file)))


def _rows_of(sizes: Sequence[tuple[int, int]]) -> dict[str, Any]:
    def new_jpeg(size: tuple[int, int]) -> str:
        Image.new("RGB", size, "teal").save(file := BytesIO(), "JPEG", comment=uuid4().hex)
        return _uri(file)

    return {"images": [*map(new_jpeg, sizes)], "return_rows": True}


def _rows_of_videos(count: int, seconds: int) -> dict[str, Any]:
    videos = [_uri(_h264(1920, 1080 + 2 * number, 2 * seconds)) for number in range(count)]
    return {"videos": videos, "return_rows": True}


def _turned_image() -> dict[str, Any]:
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    return _image(14_490, "PNG", "RGBA", exif=exif)


def _document(pages: int, side_points: int, content_bytes: int = 0) -> dict[str, Any]:
    with pikepdf.new() as pdf:
        content = pdf.make_stream(zlib.compress(b" " * content_bytes, 1))
        content.Filter = pikepdf.Name.FlateDecode
        for _ in range(pages):
            pdf.add_blank_page(page_size=(side_points, side_points)).Contents = content
        pdf.save(file := BytesIO(), stream_decode_level=pikepdf.StreamDecodeLevel.none)
    return _chat({"type": "file", "file": {"file_data": _uri(file)}})


def _video(height: int) -> dict[str, Any]:
    return _chat(_part("video", _uri(_h264(8192, height, 8))))


def _h264(width: int, height: int, frames: int) -> BytesIO:
    with av.open(file := BytesIO(), "w", "mp4") as container:
        track = container.add_stream("h264", 2, {"preset": "ultrafast"}, width=width, height=height)
        black = av.VideoFrame.from_image(Image.new("RGB", (width, height)))
        frame = black.reformat(format="yuv420p")
        for frame.pts in range(frames):
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return file


def _frames(count: int, width: int, height: int, keeps_size: bool = False) -> dict[str, Any]:
    frame = b64encode_as_string(png(Image.new("RGB", (width, height), "teal")))
    body = _chat(_part("video", "data:video/jpeg;base64," + ",".join([frame] * count)))
    size = {"shortest_edge": 4096, "longest_edge": count * width * height}
    return body | ({"mm_processor_kwargs": {"size": size}} if keeps_size else {})


def _flac(seconds: int, rate: int) -> dict[str, Any]:
    with av.open(file := BytesIO(), "w", "flac") as container:
        track = container.add_stream("flac", rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, rate), np.int16), "s16", "mono")
        frame.sample_rate = rate
        for frame.pts in range(0, seconds * rate, rate):
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return _chat(_part("audio", _uri(file)))


def _wav(nbytes: int) -> BytesIO:
    """A new WAV file in a studio's format, of which 1 GiB is twelve minutes."""
    channels, sample_bytes = 8, 4
    with wave.open(file := BytesIO(), "wb") as sound:
        sound.setparams((channels, sample_bytes, 48_000, 0, "NONE", ""))
        sound.writeframes(uuid4().bytes.ljust(nbytes, b"\0"))
    return file


def _wav_files(folder: Path, count: int, mebibytes: int) -> dict[str, Any]:
    files = [folder / f"{number}.wav" for number in range(count)]
    for file in files:
        file.write_bytes(_wav(mebibytes * _MIB).getbuffer())
    return _chat(*(_part("audio", file.as_uri()) for file in files))


def _wav_body(mebibytes: int) -> dict[str, Any]:
    return _chat(_part("audio", _uri(_wav(mebibytes * _MIB * 3 // 4))))
