"""The table of all workloads, and the workloads that run on the configured model.

Each run has its own seed, so its new images and prefixes are never cached by an earlier run.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from statistics import median
from typing import Literal, TypeAlias

import numpy as np

from raypool.bench import conversations, gpu_loads, host, retrieval, videos
from raypool.bench.client import Client, Runs, Task, Timing
from raypool.bench.paced import DEFAULT_SHAPE, Machine
from raypool.bench.pictures import photo, screenshot
from raypool.bench.qwen import SCREENSHOT_ROWS
from raypool.bench.training import KEEPING, training

_TOKENS, _CLIENTS, _BUSY_S = 16, 8, 20
_BUSY_CLIPS = 6


async def _photos(run: int) -> Iterable[list[str]]:
    return ([photo(f"interference {run} {turn} {n}") for n in range(4)] for turn in count())


async def _clips(run: int) -> Iterable[list[str]]:
    """Make all of a run's clips in advance, because encoding a clip takes the client a while."""
    return [[await videos.clip(f"interference {run} {turn}")] for turn in range(_BUSY_CLIPS)]


async def interference(
    client: Client,
    quick: bool,
    media: Callable[[int], Awaitable[Iterable[list[str]]]] = _photos,
    probe_every_s: float = 1,
) -> Runs:
    """Measure how long text requests wait while the server is busy with new media."""
    yield {}
    for run in count():
        turns = enumerate(await media(run))
        # This stream is cancelled when the media requests are done.
        stream = asyncio.create_task(
            client.ask(f"{run}: Count.", tokens=1500, timing=(gaps := Timing()))
        )
        while not gaps.tokens_s and not stream.done():
            await asyncio.sleep(0.01)

        async def images(run: int = run, turns: Iterable[tuple[int, list[str]]] = turns) -> None:
            until = time.monotonic() + (1 if quick else _BUSY_S)
            for turn, shown in takewhile(lambda _: time.monotonic() < until, turns):
                await client.ask(f"{run}.{turn}: Compare these.", *shown)

        busy, probes = asyncio.create_task(images()), list[asyncio.Task[Timing]]()
        while not busy.done():
            probes.append(asyncio.create_task(client.ask(f"{run}.{len(probes)}: Name a colour.")))
            await asyncio.wait([busy], timeout=probe_every_s)
        waits = [probe.first_token_s for probe in await asyncio.gather(*probes)]
        gap_s = gaps.worst_gap_s
        if not stream.cancel():
            stream.result()  # raises if the stream failed
        await busy
        yield {"text_first_token_p95_s": float(np.percentile(waits, 95)), "worst_gap_s": gap_s}


async def second_pass(client: Client, quick: bool) -> Runs:
    photos = [photo(f"second pass {n}") for n in range(4 if quick else 48)]
    for run in count(-1):  # the first pass is not measured
        requests = [(f"{run}.{n}: What is here?", p) for n, p in enumerate(photos)]
        waits = [await client.ask(*request, tokens=4) for request in requests]
        yield {"first_token_s": median(t.first_token_s for t in waits)} if run >= 0 else {}


async def screenshots(client: Client, quick: bool) -> Runs:
    for run in count(-1):  # the first screenshot is not measured
        request = f"{run}: What is in the field?", screenshot(f"typed {run}")
        timing = await client.ask(*request, tokens=_TOKENS)
        yield {"first_token_s": timing.first_token_s} if run >= 0 else {}


async def two_engines(client: Client, quick: bool) -> Runs:
    yield {}
    for run in count():
        photos = [photo(f"two engines {run} {n}") for n in range(2 if quick else 8)]
        requests = [
            (f"{run}.{n}.{q}: Describe.", p) for n, p in enumerate(photos) for q in range(5)
        ]
        yield {"requests_per_second": await client.per_second(requests, _TOKENS, _CLIENTS)}


async def all_new(client: Client, quick: bool) -> Runs:
    yield {}
    for run in count():
        names = [f"{run}.{n}" for n in range(2 if quick else 8)]
        requests = [(f"{name}: What is new?", photo(f"all new {name}")) for name in names]
        yield {"requests_per_second": await client.per_second(requests, _TOKENS, _CLIENTS)}


async def text_only(client: Client, quick: bool) -> Runs:
    yield {}
    for run in count():
        requests = [(f"{run}.{n}: Tell me a story.",) for n in range(8 if quick else 24)]
        yield {"requests_per_second": await client.per_second(requests, _TOKENS, _CLIENTS)}


@dataclass(frozen=True)
class Paced:
    """The setup of a workload that runs on the paced model."""

    name: str
    machine: Machine
    encoder_cache_size: int | None = None
    task: Task = "generate"
    shape: str = DEFAULT_SHAPE
    """The model, unless the user has named one."""


Setup: TypeAlias = (
    Paced
    | Literal[
        "as configured",
        "default tiling",
        "two engines",
        "hollow",
        "video",
        "training",
        "reranker",
    ]
)


@dataclass(frozen=True)
class Workload:
    """One benchmark: the requests to send, and how to set up the servers for them."""

    runs: Callable[[Client, bool], Runs]
    setup: Setup = "as configured"
    tuned: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Named sets of flags that may help stock vLLM. Each set gets its own server, which runs
    alone."""
    tuned_beside: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Like `tuned`, but these servers take turns with the default stock server and with raypool."""
    host_time_for: Literal["request", "token"] | None = None
    """If set, also report the CPU time outside the engine's core, per request or per token."""

    @property
    def task(self) -> Task:
        if isinstance(self.setup, Paced):
            return self.setup.task
        return "classify" if self.setup == "reranker" else "generate"


_CONNECTOR = {
    "ec_connector": "ECCPUConnector",
    "ec_role": "ec_both",
    "ec_connector_extra_config": {"ec_cpu_bytes": 1 << 30},
}
# The smallest steps in which the engine still encodes one image at a time.
_SMALL_STEPS = {"small steps": ("--max-num-batched-tokens=128", "--max-num-seqs=64")}
# With new images alone, vLLM's cache of processed pixels only costs copies and memory.
_UNCACHED = "--mm-processor-cache-gb=0"
_NO_PIXEL_CACHE = {"no processor cache": (_UNCACHED,)}
# Text then shares a step with a screenshot's chunk, and a step encodes only one screenshot.
_CHUNKS_OF_256 = {
    "chunks of 256": (
        "--long-prefill-token-threshold=256",
        "--max-num-batched-tokens=2048",
        _UNCACHED,
    )
}
_CHUNKS_OF_64 = {"chunks of 64": ("--long-prefill-token-threshold=64",)}
_LARGE_CACHE = {"large cache": ("--encoder-cache-size=65536",)}
_CACHES = {**_LARGE_CACHE, "CPU connector": (f"--ec-transfer-config={json.dumps(_CONNECTOR)}",)}


def _every_page(page_rows: int) -> dict[str, tuple[str]]:
    rows = (retrieval.CORPUS_PAGES + retrieval.CACHED_PAGES) * page_rows  # with room to spare
    return {"every page cached": (f"--encoder-cache-size={rows}",)}


WORKLOADS = {
    "interference": Workload(interference, tuned=_SMALL_STEPS),
    "all-new": Workload(all_new),
    "text-only": Workload(text_only),
    "second-pass": Workload(second_pass, tuned=_CACHES),
    "screenshots": Workload(screenshots, "default tiling"),
    "two-engines": Workload(two_engines, "two engines"),
    "training": Workload(training, "training", tuned_beside={KEEPING: _CACHES["large cache"]}),
    "rerank": Workload(
        partial(retrieval.rerank, queries=4),
        "reranker",
        tuned_beside=_every_page(retrieval.SMOLVLM_PAGE_ROWS),
    ),
}
_HOLLOW = {
    "follow-up": conversations.follow_up,
    "rollouts": conversations.rollouts,
    "agent": conversations.agent,
    "forgetful-agent": conversations.forgetful_agent,
    "new-screenshots": conversations.new_screenshots,
}
TENFOLD = {f"{n}-x10": Workload(partial(runs, times=10), "hollow") for n, runs in _HOLLOW.items()}
"""The workloads at ten times their usual size. They run only if they are named."""
WORKLOADS |= {name: Workload(runs, "hollow") for name, runs in _HOLLOW.items()} | TENFOLD
WORKLOADS |= {
    "lone-screenshot": Workload(conversations.lone_screenshot, "hollow"),
    "seen-screenshot": Workload(conversations.seen_screenshot, "hollow", tuned=_LARGE_CACHE),
    "beside-screenshots": Workload(
        partial(interference, media=conversations.screenshot_bursts, probe_every_s=0.05),
        "hollow",
        tuned=_CHUNKS_OF_256,
    ),
    "short-text": Workload(host.short_text, "hollow", host_time_for="request"),
    "streams": Workload(host.streams, "hollow", host_time_for="token"),
    "large-body": Workload(host.large_body, "hollow"),
    "clips-again": Workload(videos.clips_again, "video"),
    "sliding-window": Workload(videos.sliding_window, "video"),
    "beside-video": Workload(
        partial(interference, media=_clips), "video", tuned_beside=_CHUNKS_OF_64
    ),
    "new-clips": Workload(videos.new_clips, "video"),
    "long-clip": Workload(videos.long_clip, "video"),
}

_SLOWDOWN = 10
"""Two cores decode and copy the screenshots of four GPUs that are this many times too slow."""
_ONE_GPU = Paced("one GPU", Machine())
_THREE_AND_ONE = Paced("three engines and an encoder", Machine(4, 1, _SLOWDOWN))
_FOUR_ENGINES = Paced("four engines", Machine(4, 0, _SLOWDOWN), 4 * SCREENSHOT_ROWS)
_RERANKER = Paced(
    "reranker", Machine(), retrieval.CACHED_PAGES * SCREENSHOT_ROWS, "classify", "paced-2b"
)
_EMBEDDER = Paced("embedder", Machine(), task="embed", shape="paced-2b")
_PAGE_READER = Paced("page reader", Machine(), shape="paced-2b")
PACED = {
    "paced-lone": Workload(conversations.lone_screenshot, _ONE_GPU, tuned_beside=_NO_PIXEL_CACHE),
    "paced-seen": Workload(conversations.seen_screenshot, _ONE_GPU, tuned_beside=_LARGE_CACHE),
    "paced-stream": Workload(
        WORKLOADS["beside-screenshots"].runs, _ONE_GPU, tuned_beside=_CHUNKS_OF_256
    ),
    "paced-text": Workload(
        gpu_loads.text_beside_screenshots, _ONE_GPU, tuned_beside=_CHUNKS_OF_256
    ),
    "paced-capacity": Workload(gpu_loads.new_at_capacity, _THREE_AND_ONE),
    "paced-sharing": Workload(gpu_loads.seen_at_capacity, _FOUR_ENGINES),
    "paced-rerank": Workload(
        retrieval.rerank, _RERANKER, tuned_beside=_every_page(SCREENSHOT_ROWS)
    ),
    "paced-index": Workload(retrieval.index, _EMBEDDER, tuned_beside=_NO_PIXEL_CACHE),
    "paced-index-no-cache": Workload(
        partial(retrieval.index, keeps=False), _EMBEDDER, tuned_beside=_NO_PIXEL_CACHE
    ),
    "paced-ocr": Workload(retrieval.ocr, _PAGE_READER, tuned_beside=_NO_PIXEL_CACHE),
}
"""The workloads on simulated GPUs. They run only if they or a paced model are named."""
WORKLOADS |= PACED
