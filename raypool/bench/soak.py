"""Looks for leaks in a long run, with a tenth of the requests cancelled and a tenth malformed."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import httpx
import psutil
import ray

from raypool.bench import servers
from raypool.bench.cheap import CHAT, WIDTH, cheap_config, question
from raypool.bench.pictures import marked_jpeg
from raypool.bench.qwen import ROW_BYTES, SCREENSHOT_ROWS, hollow_config
from raypool.bench.report import Figures
from raypool.config import Config
from raypool.runtime.private import object_store_bytes
from raypool.supervisor.cluster import connected

ROWS = 256  # embedding tokens per image, enough for Ray to put them in its object store
_PROCESSES = ("Supervisor", "Router", "Preprocessor", "Encoder", "Engine", "Listener")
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


@dataclass(frozen=True)
class Soak:
    """The settings of one long run."""

    config: Config
    requests: int
    clients: int
    images: int
    """The number of distinct images, which is ten times as many as the cache holds."""
    file: Callable[[random.Random], bytes]
    patience_s: float
    """The longest that a client waits before it cancels a request."""


async def send(url: str, soak: Soak, requests: int, chance: random.Random) -> Counter[int | str]:
    outcomes: Counter[int | str] = Counter()

    async def client(http: aiohttp.ClientSession, numbers: Iterator[int]) -> None:
        for number in numbers:
            image = soak.file(random.Random(chance.randrange(soak.images)))
            body = chance.choice(MALFORMED) if number % 10 == 0 else question(image)
            patience_s = chance.uniform(0, soak.patience_s) if number % 10 == 5 else None
            try:
                async with asyncio.timeout(patience_s):
                    # A request that will be cancelled asks for many tokens, so that it cannot
                    # finish first.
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
        await asyncio.gather(*(client(http, numbers) for _ in range(soak.clients)))
    return outcomes


def private_mb() -> dict[str, float]:
    """The memory of each of the pool's processes, without the object store and the libraries."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        name = process.name().partition("::")[2].split(".")[0].split(":")[0]
        if name.startswith(_PROCESSES):
            found[name] = (process.memory_info().rss - process.memory_info().shared) / 1e6
    return found


def measure_soak(scratch: Path, logs: Path, quick: bool) -> Figures:
    def file(chance: random.Random) -> bytes:
        return chance.randbytes(10_000)

    cache = {"max_size": 100 * (ROWS * WIDTH * 4 + 1024), "max_pixels_size": 256 << 10}
    config = cheap_config(scratch, {"rows": ROWS}, cache=cache)
    return _measure(Soak(config, 1000 if quick else 20_000, 16, 1000, file, 0.3), logs)


def measure_hollow_soak(scratch: Path, logs: Path, quick: bool) -> Figures:
    def file(chance: random.Random) -> bytes:
        return marked_jpeg(chance.randbytes(16))

    cache = {"max_size": 10 * (SCREENSHOT_ROWS + 1) * ROW_BYTES, "max_pixels_size": 64 << 20}
    config = hollow_config(scratch, cache=cache)
    return _measure(Soak(config, 50 if quick else 500, 4, 100, file, 1), logs)


def _measure(soak: Soak, logs: Path) -> Figures:
    config, requests, chance = soak.config, soak.requests, random.Random(0)
    budget = (config.cache.max_size or 0) + (config.cache.max_pixels_size or 0)
    with (
        connected(None, lambda _: None, is_for_pool=False),
        servers.raypool(config, logs, "--address", ray.get_runtime_context().gcs_address) as server,
    ):
        (url,) = server.urls
        asyncio.run(send(url, soak, requests // 10, chance))
        warm = private_mb()
        outcomes = asyncio.run(send(url, soak, requests, chance))
        time.sleep(3)
        stats, now = httpx.get(f"{url}/v1/pool", trust_env=False).json(), private_mb()
        store_mb = object_store_bytes() / 1e6
    left = {name: stats["router"][name] for name in _IN_FLIGHT}
    left["generating"] = stats["engines"][0]["running"]
    return [
        *({"what": f"ended as {outcome}", "after": n} for outcome, n in outcomes.items()),
        *({"what": f"still {name}", "after": n} for name, n in left.items()),
        {"what": "budget of the store, MB", "after": budget / 1e6},
        {"what": "object store, MB", "after": store_mb},
        *({"what": f"{n}, MB", "after": mb, "when warm": warm.get(n)} for n, mb in now.items()),
    ]
