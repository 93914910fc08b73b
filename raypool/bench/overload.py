"""Measures a pool at up to ten times its capacity: how fast it refuses, and how much it serves."""

import asyncio
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
import numpy as np

from raypool.bench import servers
from raypool.bench.cheap import CHAT, cheap_config, question
from raypool.bench.pictures import marked_jpeg
from raypool.bench.qwen import SCREENSHOT_ROWS, hollow_config
from raypool.bench.report import Figures
from raypool.config import Config

CAPACITY, QUEUED_IMAGES = 10, 20  # in images per second, and in images
HOLLOW_RATE, HOLLOW_QUEUED_IMAGES = 1.5, 8  # about what two cores serve
WARM_S = 6


async def offer(
    url: str, per_second: float, seconds: float, new_file: Callable[[], bytes]
) -> list[tuple[int, float, float]]:
    """Send new images at random times, without waiting for answers.

    Returns the status, end time and duration of each request that ended in the measured period.
    """
    began, arrivals, requests = time.monotonic(), random.Random(0), []
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:

        async def one() -> tuple[int, float, float]:
            sent = time.monotonic()
            async with http.post(CHAT, json=question(new_file())) as response:
                await response.read()
            return response.status, time.monotonic() - began, time.monotonic() - sent

        due = 0.0
        while (due := due + arrivals.expovariate(per_second)) < WARM_S + seconds:
            await asyncio.sleep(began + due - time.monotonic())
            requests.append(asyncio.create_task(one()))
        results = await asyncio.gather(*requests)
    return [result for result in results if WARM_S <= result[1] < WARM_S + seconds]


def measure_overload(scratch: Path, logs: Path, quick: bool) -> Figures:
    tower = {"rows": 4, "seconds_per_image": 1 / CAPACITY}
    config = cheap_config(scratch, tower, router={"max_queued_cost": 4 * QUEUED_IMAGES})
    return _measure(config, logs, CAPACITY, 5 if quick else 30, lambda: os.urandom(20_000))


def measure_hollow_overload(scratch: Path, logs: Path, quick: bool) -> Figures:
    router = {"max_queued_cost": SCREENSHOT_ROWS * HOLLOW_QUEUED_IMAGES}
    config, seconds = hollow_config(scratch, router=router), 15 if quick else 45
    return _measure(config, logs, HOLLOW_RATE, seconds, lambda: marked_jpeg(os.urandom(16)))


def _measure(
    config: Config, logs: Path, rate: float, seconds: float, new_file: Callable[[], bytes]
) -> Figures:
    figures = []
    with servers.raypool(config, logs) as server:
        (url,) = server.urls
        for times in (1, 2, 10):
            results = asyncio.run(offer(url, times * rate, seconds, new_file))
            good, refused = ([s for code, _, s in results if code == c] for c in (200, 429))
            p50, p99 = np.percentile(refused, [50, 99]) if refused else (None, None)
            figures.append(
                {
                    "offered_per_second": times * rate,
                    "served_per_second": len(good) / seconds,
                    "served_p50_s": float(np.median(good)) if good else None,
                    "refused_per_second": len(refused) / seconds,
                    "refused_p50_s": p50,
                    "refused_p99_s": p99,
                    "other_statuses": len(results) - len(good) - len(refused),
                }
            )
    return figures
