"""Sends a user's requests to one server, and sums up what came back."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from typing import Any

import aiohttp
import numpy as np

from raypool.bench.client import as_payload, session
from raypool.bench.traffic import Line, Traffic
from raypool.errors import ConfigError

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
_LIMITS = ("ttft", "tpot", "e2el")


@dataclass
class Outcome:
    """The timing, token counts and error of one replayed request."""

    line: int
    tokens_s: list[float] = field(default_factory=list)
    """When each piece of the answer arrived, in seconds since the request was due."""
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    images: Counter[str] = field(default_factory=Counter)
    error: str | None = None

    def meets(self, limits_s: Mapping[str, float]) -> bool:
        first, last = self.tokens_s[0], self.tokens_s[-1]
        took = {"ttft": first, "tpot": (last - first) / max(1, self.tokens - 1), "e2el": last}
        return all(took[name] <= limit for name, limit in limits_s.items())


def limits_of(given: Sequence[str]) -> dict[str, float]:
    """Parse limits of the form `NAME:MILLISECONDS`, as in `vllm bench serve`, into seconds."""
    limits = {}
    for each in given:
        name, _, number = each.partition(":")
        if name not in _LIMITS or not number.replace(".", "", 1).isdecimal():
            raise ConfigError(f"--goodput: expected ttft:MS, tpot:MS or e2el:MS, got {each!r}")
        limits[name] = float(number) / 1000
    return limits


async def replay(
    traffic: Traffic, urls: Sequence[str], concurrency: int
) -> tuple[list[Outcome], float]:
    """Send all the requests, and return their outcomes and the total time in seconds.

    If the requests have arrival times, each is sent at its time, whether or not earlier ones have
    finished. Otherwise `concurrency` requests are open at once.
    """
    room = asyncio.Semaphore(len(traffic) if traffic.is_timed else concurrency)
    next_url = cycle(urls)
    lines, sent, began = iter(traffic), [], time.perf_counter()
    async with session() as http:
        while each := await asyncio.to_thread(next, lines, None):
            number, line = each
            await room.acquire()
            due = time.perf_counter() if line.arrival_s is None else began + line.arrival_s
            await asyncio.sleep(due - time.perf_counter())
            sent.append(asyncio.create_task(_send(http, next(next_url), number, line, due)))
            sent[-1].add_done_callback(lambda _: room.release())
        return await asyncio.gather(*sent), time.perf_counter() - began


async def _send(
    http: aiohttp.ClientSession, url: str, number: int, line: Line, due: float
) -> Outcome:
    outcome, body = Outcome(number), {k: v for k, v in line.body.items() if k != "model"}
    try:
        async with http.post(url + line.url, data=as_payload(body | _STREAMED)) as reply:
            if reply.status != 200:
                outcome.error = f"{reply.status}: {await reply.text():.300}"
                return outcome
            for pair in filter(None, reply.headers.get("X-Raypool-Images", "").split(", ")):
                how, _, count = pair.partition("=")
                outcome.images[how] = int(count)
            async for text in reply.content:
                if text.startswith(b"data: {"):
                    _note(outcome, json.loads(text[6:]), time.perf_counter() - due)
    except aiohttp.ClientError as error:
        outcome.error = repr(error)
    if not outcome.tokens_s:
        outcome.error = outcome.error or "no token came"
    return outcome


def _note(outcome: Outcome, event: Mapping[str, Any], waited_s: float) -> None:
    if "error" in event:
        outcome.error = f"{event['error']!s:.300}"
    if choices := [c for c in event.get("choices", ()) if c.get("token_ids") and not c["index"]]:
        outcome.tokens_s.append(waited_s)  # of `n` samples, the first is timed
        outcome.tokens += len(choices[0]["token_ids"])
    if usage := event.get("usage"):
        outcome.prompt_tokens = usage["prompt_tokens"]
        outcome.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def speed_of(
    outcomes: Sequence[Outcome], seconds: float, limits_s: Mapping[str, float]
) -> dict[str, float]:
    """The throughput and latency of the answered requests. A failed request adds no goodput."""
    good = [outcome for outcome in outcomes if outcome.error is None]
    waits = {
        "first_token": [outcome.tokens_s[0] for outcome in good],
        "between_tokens": [b - a for each in good for a, b in pairwise(each.tokens_s)],
    }
    figures = {"requests_per_second": len(good) / seconds}
    if limits_s:
        figures["goodput_per_second"] = sum(each.meets(limits_s) for each in good) / seconds
    for name, values in waits.items():
        for rank in (50, 95, 99) if values else ():
            figures[f"{name}_p{rank}_s"] = float(np.percentile(values, rank))
    return figures


def reuse_of(outcomes: Sequence[Outcome]) -> dict[str, int]:
    """Count the failures and the reused tokens and items. Only raypool reports on the items."""
    images = Counter[str]()
    for outcome in outcomes:
        images.update(outcome.images)
    return {
        "failed": sum(outcome.error is not None for outcome in outcomes),
        "prompt_tokens": sum(outcome.prompt_tokens for outcome in outcomes),
        "cached_tokens": sum(outcome.cached_tokens for outcome in outcomes),
        **{f"images_{how}": count for how, count in images.items()},
    }
