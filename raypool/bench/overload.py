"""Are refusals prompt at ten times capacity, and does the admitted throughput hold?

python -m raypool.bench.overload
"""

import asyncio
import os
import random
import time
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from raypool.bench.cheap import cheap_config
from raypool.bench.served import CHAT, question, served

CAPACITY, QUEUED_IMAGES = 10, 20  # images a second, and images
WARM_S, MEASURED_S = 6, 30


def config(folder: Path) -> dict[str, Any]:
    limits = {"router": {"max_queued_cost": 4 * QUEUED_IMAGES}}
    return cheap_config(folder, rows=4, seconds_per_image=1 / CAPACITY) | limits


async def offer(url: str, per_second: float) -> list[tuple[int, float, float]]:
    """New images at random times, whatever comes back. Each one's status, end and duration."""
    began, arrivals, requests = time.monotonic(), random.Random(0), []
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:

        async def one() -> tuple[int, float, float]:
            sent = time.monotonic()
            async with http.post(CHAT, json=question(os.urandom(20_000))) as response:
                await response.read()
            return response.status, time.monotonic() - began, time.monotonic() - sent

        due = 0.0
        while (due := due + arrivals.expovariate(per_second)) < WARM_S + MEASURED_S:
            await asyncio.sleep(began + due - time.monotonic())
            requests.append(asyncio.create_task(one()))
        results = await asyncio.gather(*requests)
    return [result for result in results if WARM_S <= result[1] < WARM_S + MEASURED_S]


def main() -> None:
    print("offered/s  served/s  served p50 s  refused/s  refused p50 ms  p99 ms  other")
    with served(config) as url:
        for times in (1, 2, 10):
            results = asyncio.run(offer(url, times * CAPACITY))
            good, refused = (
                [s for status, _, s in results if status == code] for code in (200, 429)
            )
            p50, p99 = np.percentile(refused or [np.nan], [50, 99]) * 1000
            print(
                f"{times * CAPACITY:9}{len(good) / MEASURED_S:10.1f}{np.median(good):14.2f}"
                f"{len(refused) / MEASURED_S:11.1f}{p50:16.0f}{p99:8.0f}"
                f"{len(results) - len(good) - len(refused):7}"
            )


if __name__ == "__main__":
    main()
