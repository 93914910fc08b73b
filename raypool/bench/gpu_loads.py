"""The workloads that keep GPUs busy with screenshots, and so are sized for the paced model."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from itertools import count

import numpy as np

from raypool.bench.client import Client, Runs, Timing
from raypool.bench.pictures import jpeg_screenshots

_BUSY_S, _TEXTS_PER_S = 15, 10
_CLIENTS, _NEW, _SEEN, _PASSES = 16, 96, 36, 2


async def _arrivals(
    seed: str, number: int, seconds: float, send: Callable[[int], Awaitable[Timing]]
) -> list[Timing]:
    """Send requests at random times, whether or not the earlier ones have been answered."""
    chance = random.Random(seed)

    async def one(index: int, at_s: float) -> Timing:
        await asyncio.sleep(at_s)
        return await send(index)

    return await asyncio.gather(*(one(n, chance.uniform(0, seconds)) for n in range(number)))


async def text_beside_screenshots(client: Client, quick: bool) -> Runs:
    """Time short text requests while new screenshots take half of what the GPUs can do."""
    assert client.screenshots_per_s is not None
    seconds = 2 if quick else _BUSY_S
    number = round(seconds * client.screenshots_per_s / 2)

    async def measure(run: int) -> dict[str, float]:
        images = await jpeg_screenshots(f"half {run}", number)

        def screenshot(n: int) -> Awaitable[Timing]:
            return client.ask(f"{run}.{n}: What is here?", images[n])

        def text(n: int) -> Awaitable[Timing]:
            return client.ask(f"{run}.{n}: Name a colour.")

        texts, screenshots = await asyncio.gather(
            _arrivals(f"text {run}", seconds * _TEXTS_PER_S, seconds, text),
            _arrivals(f"screenshots {run}", number, seconds, screenshot),
        )
        return {
            "text_first_token_p95_s": float(np.percentile([t.first_token_s for t in texts], 95)),
            "screenshot_first_token_s": float(np.median([t.first_token_s for t in screenshots])),
        }

    yield {}
    for run in count():
        yield await measure(run)


async def new_at_capacity(client: Client, quick: bool) -> Runs:
    yield {}
    for run in count():
        images = await jpeg_screenshots(f"capacity {run}", _CLIENTS if quick else _NEW)
        requests = [(f"{run}.{n}: What is here?", image) for n, image in enumerate(images)]
        yield {"requests_per_second": await client.per_second(requests, 1, _CLIENTS)}


async def seen_at_capacity(client: Client, quick: bool) -> Runs:
    """Ask a new question about each of a set of screenshots in turn."""
    images = await jpeg_screenshots("seen in turn", _SEEN)
    for run in count(-1):  # the first pass is not measured
        shown = images * (1 if quick or run < 0 else _PASSES)
        requests = [(f"{run}.{n}: What is this?", image) for n, image in enumerate(shown)]
        per_second = await client.per_second(requests, 1, _CLIENTS)
        yield {"requests_per_second": per_second} if run >= 0 else {}
