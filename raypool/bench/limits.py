"""Sends inputs just below and just above each limit on memory.

It measures how much memory an accepted request takes, and how soon a refused request fails.
"""

import resource
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from uuid import uuid4

import av
import httpx
import pikepdf
import psutil
from PIL import ExifTags, Image
from pybase64 import b64encode_as_string

from raypool.bench import servers
from raypool.bench.pictures import jpeg_screenshot
from raypool.bench.qwen import hollow_config
from raypool.bench.report import Figures
from raypool.media.samples import png
from raypool.runtime.processes import own_bytes

_CAP_BYTES = 4 << 30
"""How much memory the preprocessor may allocate beyond what it has at the start."""
_SAMPLE_S = 0.01
_RENDER, _ENCODE = "/v1/chat/completions/render", "/v1/encode"


@dataclass(frozen=True)
class _Trial:
    limit: str
    input: str
    body: Callable[[], dict[str, Any]]
    route: str = "/tokenize"
    """The default route decodes and preprocesses the media, but runs no tower."""
    clients: int = 1


def measure_limits(scratch: Path, logs: Path, quick: bool) -> Figures:
    """Run every trial at the default limits, on a pool with one preprocessor and one front end."""
    config = hollow_config(scratch, preprocessor={"replicas": 1}, server={"replicas": 1})
    config = config.with_engine_args(trust_request_mm_kwargs=True)
    with (
        # vLLM's own limit would refuse a large clip first, on some models.
        servers.raypool(config, logs, VLLM_MAX_MEDIA_PREPROCESSING_BYTES="0") as server,
        httpx.Client(base_url=server.urls[0], timeout=600, trust_env=False) as http,
    ):
        preprocessor = psutil.Process(http.get("/v1/pool").json()["preprocessors"][0]["pid"])
        cap = preprocessor.memory_info().data + _CAP_BYTES
        preprocessor.rlimit(resource.RLIMIT_DATA, (cap, cap))
        idle_bytes = own_bytes(server.family())
        return [_run(trial, http, server, idle_bytes) for trial in _trials()]


def _trials() -> Iterator[_Trial]:
    for side in (14_490, 14_500):
        yield _Trial("max_image_pixels", f"a PNG of {side:,} squared", partial(_image, side, "PNG"))
    yield _Trial("max_image_pixels", "14,490, with alpha and turned", _turned_image)
    for side in (10_100, 10_200):
        yield _Trial(
            "max_image_memory", f"a WebP of {side:,} squared", partial(_image, side, "WEBP")
        )
    for count in (100, 101):
        yield _Trial("max_pages", f"{count} small pages", partial(_document, count, 72))
    yield _Trial("max_page_pixels", "3 pages of 100 inches", partial(_document, 3, 7200))
    for size in (400, 1100):
        body = partial(_document, 1, 72, size * 10**6)
        yield _Trial("max_page_memory", f"a page that inflates to {size:,} MB", body)
    for height in (4352, 4368):
        yield _Trial("max_frame_pixels", f"H.264 of 8,192 x {height:,}", partial(_video, height))
    for count in (2048, 2049):
        yield _Trial(
            "max_video_frames", f"{count:,} listed frames", partial(_frames, count, 64, 64)
        )
    yield _Trial("max_decoded_size", "87 listed 4K frames", partial(_frames, 87, 3840, 2160))
    for count in (20, 22):
        body = partial(_frames, count, 3840, 2176, keeps_size=True)
        yield _Trial("max_decoded_size", f"{count} 4K frames at their full size", body)
    for count in (12, 13):
        body = partial(_rows_of, [(1920, 1080)] * count)
        yield _Trial("max_response_size", f"the rows of {count} screenshots", body, _ENCODE)
    body = partial(_rows_of, [(8000 + n, 6000) for n in range(11)])
    yield _Trial("max_response_size", "the rows of 11 photos of 48 megapixels", body, _ENCODE)
    body = partial(_rows_of, [(150 + n // 32, 150 + n % 32) for n in range(999)])
    yield _Trial("max_response_size", "the rows of 999 thumbnails of as many sizes", body, _ENCODE)
    body = partial(_chat, *(_part("image", jpeg_screenshot(str(n))) for n in range(65)))
    yield _Trial("max_response_size", "a render of 65 screenshots", body, _RENDER)
    body = partial(_document, 70, 720)
    yield _Trial("max_response_size", "a render of 70 pages", body, _RENDER)
    body = partial(_chat, *[_part("image", jpeg_screenshot(""))] * 6)
    yield _Trial("max_response_size", "60 renders of 6 screenshots at once", body, _RENDER, 60)


def _run(
    trial: _Trial, http: httpx.Client, server: servers.Server, idle_bytes: int
) -> dict[str, Any]:
    def send() -> int:
        with http.stream("POST", trial.route, json=body) as response:
            for _ in response.iter_raw():
                pass
        return response.status_code

    body, peak = trial.body(), 0
    began = time.monotonic()
    with ThreadPoolExecutor(trial.clients) as threads:
        sent = [threads.submit(send) for _ in range(trial.clients)]
        while not all(each.done() for each in sent):
            peak = max(peak, own_bytes(server.family()) - idle_bytes)
            time.sleep(_SAMPLE_S)
    return {
        "limit": trial.limit,
        "input": trial.input,
        "status": ", ".join(sorted({str(each.result()) for each in sent})),
        "seconds": round(time.monotonic() - began, 1),
        "peak above idle, MB": round(peak / 1e6),
    }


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
    with av.open(file := BytesIO(), "w", "mp4") as container:
        track = container.add_stream("h264", 2, {"preset": "ultrafast"}, width=8192, height=height)
        frame = av.VideoFrame.from_image(Image.new("RGB", (8192, height))).reformat(
            format="yuv420p"
        )
        for frame.pts in range(8):
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return _chat(_part("video", _uri(file)))


def _frames(count: int, width: int, height: int, keeps_size: bool = False) -> dict[str, Any]:
    frame = b64encode_as_string(png(Image.new("RGB", (width, height), "teal")))
    body = _chat(_part("video", "data:video/jpeg;base64," + ",".join([frame] * count)))
    size = {"shortest_edge": 4096, "longest_edge": count * width * height}
    return body | ({"mm_processor_kwargs": {"size": size}} if keeps_size else {})
