"""The video workloads, and a small Qwen3-VL whose tower does a realistic share of the work.

The model is Qwen3-VL-2B at a quarter of its width and depth, with random weights. For each token of
a video, the tower's matrices take 25 million multiplications, and the language model's 22 million.
"""

import asyncio
from functools import lru_cache
from io import BytesIO
from itertools import count
from pathlib import Path
from statistics import median

import av
from PIL import Image
from pybase64 import b64encode_as_string

from raypool.bench.client import Client, Runs
from raypool.bench.pictures import photo, scene
from raypool.bench.qwen import write_qwen
from raypool.config import Config

_SIZE, _SECONDS, _FPS = (640, 360), 8, 30
_LONG = (1920, 1080), 150, 2
"""The long clip's size, seconds and frame rate. The model samples at this rate, so it sees every
frame."""
_WINDOW, _STEP, _CLIPS, _TOKENS = 16, 2, 4, 16


def video_config(folder: Path) -> Config:
    """Write the video model to the folder, and return its config."""
    text = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 7}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 8192}
    vision = {"depth": 6, "hidden_size": 256, "intermediate_size": 1024, "num_heads": 4}
    write_qwen(folder, text, vision | {"deepstack_visual_indexes": [1, 2, 4]}, 1 << 21, 1 << 22)
    return Config(model=str(folder), engine={"args": {"dtype": "float32"}})


def _frame(seed: str, number: int, size: tuple[int, int] = _SIZE) -> Image.Image:
    return scene(seed, size).rotate(number)


async def clip(seed: str) -> str:
    """Make a clip on a thread, so that the client notices if a server closes a connection."""
    return await asyncio.to_thread(_clip, seed)


@lru_cache(2 * _CLIPS)  # every server is sent the same clips
def _clip(
    seed: str, size: tuple[int, int] = _SIZE, seconds: int = _SECONDS, fps: int = _FPS
) -> str:
    """An MP4 in H.264, as a `data:` URI. The model samples two frames of each second."""
    with av.open(file := BytesIO(), "w", "mp4") as container:
        track = container.add_stream("h264", fps, {"preset": "veryfast", "threads": "1"})
        track.width, track.height = size
        for number in range(seconds * fps):
            container.mux(track.encode(av.VideoFrame.from_image(_frame(seed, number, size))))
        container.mux(track.encode())
    return f"data:video/mp4;base64,{b64encode_as_string(file.getvalue())}"


async def clips_again(client: Client, quick: bool) -> Runs:
    """Ask new questions about more clips than the engine's encoder cache holds."""
    clips = [await clip(f"again {n}") for n in range(2 if quick else _CLIPS)]
    for run in count(-1):  # the first pass is not measured
        waits = [await client.ask(f"{run}.{n}: What happens?", c) for n, c in enumerate(clips)]
        yield {"first_token_s": median(t.first_token_s for t in waits)} if run >= 0 else {}


async def sliding_window(client: Client, quick: bool) -> Runs:
    def jpeg(number: int) -> str:
        _frame("window", number).save(file := BytesIO(), "JPEG")
        return b64encode_as_string(file.getvalue())

    async def wait_s(step: int) -> float:
        window = ",".join(map(jpeg, range(step * _STEP, step * _STEP + _WINDOW)))
        timing = await client.ask(f"{step}: What now?", f"data:video/jpeg;base64,{window}")
        return timing.first_token_s

    await wait_s(next(steps := count()))
    yield {}
    while True:
        yield {
            "first_token_s": median([await wait_s(next(steps)) for _ in range(1 if quick else 4)])
        }


async def new_clips(client: Client, quick: bool) -> Runs:
    yield {}
    for run in count():
        names = [f"{run}.{n}" for n in range(2 if quick else _CLIPS)]
        requests = [(f"{name}: What is new?", await clip(f"new {name}")) for name in names]
        yield {"requests_per_second": await client.per_second(requests, _TOKENS, _CLIPS)}


async def long_clip(client: Client, quick: bool) -> Runs:
    """Send a long clip, a new photo one second later, and then the clip with another question."""
    size, seconds, fps = _LONG
    yield {}
    for run in count():
        film = await asyncio.to_thread(_clip, f"long {run}", size, 10 if quick else seconds, fps)
        first = asyncio.create_task(client.ask(f"{run}: What happens?", film))
        await asyncio.sleep(1)
        beside = await client.ask(f"{run}: What is this?", photo(f"beside {run}"))
        yield {
            "first_token_s": (await first).first_token_s,
            "photo_first_token_s": beside.first_token_s,
            "again_first_token_s": (await client.ask(f"{run}: And then?", film)).first_token_s,
        }
