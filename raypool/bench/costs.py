"""Measures what a run costs its server: CPU time by process, memory, and embeddings copied."""

import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import httpx
import psutil

from raypool.bench.client import Client
from raypool.bench.servers import Server

_SAMPLE_EVERY_S = 0.02
# Each kind of process, with a pattern for its title. The "others" are mostly Ray's own processes.
_KINDS = {
    "front end": r"ray::Listener|vllm serve",
    "engine cores": r"VLLM::",
    "engine actors": r"ray::Engine",
    "router": r"ray::Router",
    "preprocessors": r"ray::Preprocessor",
    "encoders": r"ray::Encoder",
    "others": r"",
}
TABLES = {
    "Processor seconds of a run": tuple(_KINDS),
    "MB of memory in a run": ("peak", "added", "copied for a request"),
}


@contextmanager
def measured(server: Server, client: Client) -> Iterator[dict[str, float]]:
    """Measure the server's costs during the block. The yielded dict is filled at the end."""
    figures: dict[str, float] = {}
    family = server.family()
    held, copied, sent = held_bytes(family), _copied_bytes(server), client.done["request"]
    seconds = _seconds(family)
    # Sample the whole machine's free memory. Asking each process would use the cores that are being
    # measured.
    free, done = [psutil.virtual_memory().available], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_EVERY_S):
            free.append(psutil.virtual_memory().available)

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield figures
    finally:
        done.set()
        sampler.join()
    figures |= {kind: now - seconds[kind] for kind, now in _seconds(family).items()}
    added = free[0] - min(free)
    figures |= {"peak": (held + added) / 1e6, "added": added / 1e6}
    if server.is_pool:
        copied = _copied_bytes(server) - copied
        figures["copied for a request"] = copied / (client.done["request"] - sent) / 1e6


def outside_the_core_s(figures: Mapping[str, float]) -> float:
    """The CPU seconds of all of a server's processes except vLLM's engine cores."""
    return sum(figures.get(kind, 0) for kind in _KINDS if kind != "engine cores")


def _seconds(family: list[psutil.Process]) -> Counter[str]:
    seconds = Counter[str]()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            kind = next(k for k, pattern in _KINDS.items() if re.search(pattern, title))
            seconds[kind] += sum(process.cpu_times()[:2])
    return seconds


def held_bytes(family: list[psutil.Process]) -> int:
    """The total memory of these processes. Pages that they share count once."""
    total = 0
    for process in family:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def _copied_bytes(server: Server) -> int:
    """The bytes of embeddings copied so far from the object store into the staging regions."""
    if not server.is_pool:
        return 0
    stats = httpx.get(f"{server.urls[0]}/v1/pool", timeout=60, trust_env=False).json()
    return sum(engine["bytes_copied"] for engine in stats["engines"])
