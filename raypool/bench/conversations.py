"""The workloads of agents and trainers: 1080p screenshots, alone and in long conversations.

`times` multiplies the conversation's length, or the number of concurrent requests. Each run has its
own new images, so it never finds them cached by an earlier run.
"""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from itertools import count
from statistics import median
from typing import Any

from raypool.bench.client import Client, Runs, user
from raypool.bench.pictures import jpeg_screenshot

_TURNS, _ROLLOUTS, _KEPT, _NEW, _AT_ONCE, _QUESTIONS = 8, 8, 4, 12, 4, 10
_BURSTS = 6


def _conversation(screenshots: Sequence[str], first_turn: int = 0) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": "You work a computer."}]
    for turn, image in enumerate(screenshots, first_turn):
        reply = {"role": "assistant", "content": f"I click on item {turn}."}
        messages += [user(f"Step {turn}. What next?", image), reply]
    return messages


def _screenshots(name: str, number: int) -> list[str]:
    return [jpeg_screenshot(f"{name} {n}") for n in range(number)]


async def _seconds(work: Awaitable[Any]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def screenshot_bursts(run: int) -> list[list[str]]:
    return [_screenshots(f"burst {run} {turn}", _AT_ONCE) for turn in range(_BURSTS)]


async def lone_screenshot(client: Client, quick: bool) -> Runs:
    yield {}
    for run in count():
        yield await _one_at_a_time(client, run, _screenshots(f"lone {run}", _NEW))


async def seen_screenshot(client: Client, quick: bool) -> Runs:
    """Ask new questions about more screenshots than stock's encoder cache holds by default."""
    await _one_at_a_time(client, -1, images := _screenshots("seen", _NEW))
    yield {}
    for run in count():
        yield await _one_at_a_time(client, run, images)


async def _one_at_a_time(client: Client, run: int, images: Sequence[str]) -> dict[str, float]:
    waits = [await client.ask(f"{run}.{n}: What is this?", image) for n, image in enumerate(images)]
    return {"first_token_s": median(timing.first_token_s for timing in waits)}


async def follow_up(client: Client, quick: bool, times: int = 1) -> Runs:
    history = _conversation(_screenshots(f"history {times}", _TURNS * times))
    await client.send("history", [*history, user("Are we done?")])
    yield {}
    for run in count():
        questions = [f"{run}.{n}: Are we done?" for n in range(_QUESTIONS)]
        waits = [await _seconds(client.send(q, [*history, user(q)])) for q in questions]
        yield {"time_s": median(waits)}


async def rollouts(client: Client, quick: bool, times: int = 1) -> Runs:
    history = _conversation(_screenshots("history 1", _TURNS))
    await client.send("history", [*history, user("Are we done?")])
    yield {}
    for run in count():
        messages, crowd = [*history, user(f"{run}: Go on.")], range(_ROLLOUTS * times)
        together = asyncio.gather(*(client.send(f"{run}.{n}", messages, 4) for n in crowd))
        yield {"time_s": await _seconds(together)}


async def agent(client: Client, quick: bool, times: int = 1, kept: int | None = None) -> Runs:
    """An agent that adds a screenshot at every turn. It keeps the last `kept` ones, or else all."""
    yield {}
    for run in count():
        screenshots, total_s = _screenshots(f"agent {times} {kept} {run}", _TURNS * times), 0.0
        for turn in range(1, len(screenshots) + 1):
            first = max(0, turn - (kept or turn))
            messages = _conversation(screenshots[first:turn], first)[:-1]
            total_s += await _seconds(client.send(f"{run}.{turn}", messages))
        yield {"time_s": total_s}


def forgetful_agent(client: Client, quick: bool, times: int = 1) -> Runs:
    """An agent that keeps only its last few screenshots, so its prefix changes at every turn."""
    return agent(client, quick, times, _KEPT)


async def new_screenshots(client: Client, quick: bool, times: int = 1) -> Runs:
    yield {}
    for run in count():
        images = _screenshots(f"new {times} {run}", _NEW * times)
        requests = [(f"{run}.{n}: What is here?", image) for n, image in enumerate(images)]
        yield {"time_s": len(requests) / await client.per_second(requests, 1, _AT_ONCE * times)}
