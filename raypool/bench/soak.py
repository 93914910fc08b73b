"""Does anything leak? A tenth of the requests are cancelled, and a tenth are malformed."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import httpx
import psutil
import ray

from raypool.bench import servers
from raypool.bench.cheap import CHAT, WIDTH, cheap_config, question
from raypool.bench.report import Figures
from raypool.control.cluster import connected
from raypool.rpc.private import object_store_bytes

ROWS, CACHED_IMAGES, CLIENTS = 256, 100, 16  # an image's rows are large enough for the store
CACHE_BYTES, PIXELS_BYTES = CACHED_IMAGES * (ROWS * WIDTH * 4 + 1024), 256 << 10
_PROCESSES = ("Supervisor", "Router", "Preprocessor", "Encoder", "Engine", "ServeReplica")
_IN_FLIGHT = ("preparing", "encoding", "waiters", "admitted_bytes", "ahead_bytes")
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
    found = {}
    for process in psutil.Process().children(recursive=True):
        name = process.name().partition("::")[2].split(".")[0].split(":")[0]
        if name.startswith(_PROCESSES):
            found[name] = (process.memory_info().rss - process.memory_info().shared) / 1e6
    return found


def measure_soak(scratch: Path, logs: Path, quick: bool) -> Figures:
    cache = {"max_size": CACHE_BYTES, "max_pixels_size": PIXELS_BYTES}
    config = cheap_config(scratch, {"rows": ROWS}, cache=cache)
    requests, chance = 1000 if quick else 20_000, random.Random(0)
    with (
        connected(None, lambda _: None),
        servers.raypool(config, logs, "--address", ray.get_runtime_context().gcs_address) as server,
    ):
        (url,) = server.urls
        asyncio.run(send(url, requests // 10, chance))
        warm = private_mb()
        outcomes = asyncio.run(send(url, requests, chance))
        time.sleep(3)
        stats, now = httpx.get(f"{url}/v1/pool", trust_env=False).json(), private_mb()
        store_mb = object_store_bytes() / 1e6
    left = {name: stats["router"][name] for name in _IN_FLIGHT}
    left["generating"] = stats["engines"][0]["running"]
    return [
        *({"what": f"ended as {outcome}", "after": n} for outcome, n in outcomes.items()),
        *({"what": f"still {name}", "after": n} for name, n in left.items()),
        {"what": "budget of the store, MB", "after": (CACHE_BYTES + PIXELS_BYTES) / 1e6},
        {"what": "object store, MB", "after": store_mb},
        *({"what": f"{n}, MB", "after": mb, "when warm": warm.get(n)} for n, mb in now.items()),
    ]
