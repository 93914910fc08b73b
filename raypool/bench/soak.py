"""Does anything leak? A tenth of the requests are cancelled, and a tenth are malformed.

python -m raypool.bench.soak [REQUESTS]
"""

import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from raypool.bench.cheap import WIDTH, cheap_config
from raypool.bench.served import CHAT, question, served
from raypool.control.cluster import connected

ROWS, CACHED_IMAGES, CLIENTS = 256, 100, 16  # an image's rows are large enough for the store
CACHE_BYTES, PIXELS_BYTES = CACHED_IMAGES * (ROWS * WIDTH * 4 + 1024), 256 << 10
MALFORMED = (
    question(b"bad image"),
    question(b"") | {"temperature": -1},
    {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": "data:;base64,?"}]}
        ]
    },
    {"messages": "none"},
)


def config(folder: Path) -> dict[str, Any]:
    cache = {"max_size": CACHE_BYTES, "max_pixels_size": PIXELS_BYTES}
    return cheap_config(folder, rows=ROWS) | {"cache": cache}


async def send(url: str, requests: int, chance: random.Random) -> Counter[int | str]:
    outcomes: Counter[int | str] = Counter()

    async def client(http: aiohttp.ClientSession, numbers: Iterator[int]) -> None:
        for number in numbers:
            image = random.Random(chance.randrange(10 * CACHED_IMAGES)).randbytes(10_000)
            body = chance.choice(MALFORMED) if number % 10 == 0 else question(image)
            try:
                async with asyncio.timeout(chance.uniform(0, 0.3) if number % 10 == 5 else None):
                    # The cancelled ones ask for more, so that none ends before its client leaves.
                    more = {"max_tokens": 600, "ignore_eos": True} if number % 10 == 5 else {}
                    async with http.post(
                        CHAT, json=body | more | {"stream": number % 3 == 0}
                    ) as reply:
                        await reply.read()
                outcomes[reply.status] += 1
            except TimeoutError:
                outcomes["cancelled"] += 1

    async with aiohttp.ClientSession(url) as http:
        numbers = iter(range(requests))
        await asyncio.gather(*(client(http, numbers) for _ in range(CLIENTS)))
    return outcomes


def private_mb() -> dict[str, float]:
    """Of each of the pool's processes, without the store's pages and the libraries'."""
    names = (
        "Supervisor",
        "Router",
        "Preprocessor",
        "Encoder",
        "Engine",
        "EngineCor",
        "ServeReplica",
    )
    found = {}
    for process in psutil.Process().children(recursive=True):
        if (name := process.name().partition("::")[2].split(".")[0].split(":")[0]).startswith(
            names
        ):
            found[name] = (process.memory_info().rss - process.memory_info().shared) / 1e6
    return found


def main(requests: int = 20_000) -> None:
    with (
        connected(None, print),
        served(config, "--address", ray.get_runtime_context().gcs_address) as url,
    ):
        chance, address = random.Random(0), ray.get_runtime_context().gcs_address
        asyncio.run(send(url, requests // 10, chance))
        warm, began = private_mb(), time.monotonic()
        outcomes = asyncio.run(send(url, requests, chance))
        print(f"{requests:,} requests in {time.monotonic() - began:.0f} s: {dict(outcomes)}")
        time.sleep(3)
        stats = httpx.get(f"{url}/v1/pool").json()
        left = {
            name: stats["router"][name]
            for name in ("preparing", "encoding", "waiters", "admitted_bytes")
        }
        print("In flight:", left | {"generating": stats["engines"][0]["running"]})
        print("Cache:", stats["cache"])
        store = get_memory_info_reply(get_state_from_address(address)).store_stats
        budget = CACHE_BYTES + PIXELS_BYTES
        print(f"Object store: {store.object_store_bytes_used / 1e6:.1f} of {budget / 1e6:.1f} MB")
        for name, mb in private_mb().items():
            print(
                f"{name:14}{warm[name]:8.1f} MB when warm{mb:8.1f} now{mb / warm[name] - 1:+8.1%}"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
