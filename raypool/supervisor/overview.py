"""A pool at a glance, as tables of text. `raypool status` and the page at / both show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import ByteSize

Stats = Mapping[str, Any]


@dataclass(frozen=True)
class Section:
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def condition(stats: Stats) -> str:
    if not stats["healthy"]:
        return "draining" if stats["draining"] else "down"
    whole = all(actor["state"] in ("ready", "draining") for _, actor in _actors(stats))
    return "healthy" if whole and not _weights(stats, "failed") else "degraded"


def _weights(stats: Stats, *states: str) -> list[tuple[str, ...]]:
    """A row, if they are in one of these states."""
    weights = stats.get("weights", {})
    if weights.get("state") not in states:
        return []
    return [(weights["state"], weights["version"], weights["detail"])]


def sections(stats: Stats) -> list[Section]:
    router, cache = stats["router"], stats["cache"]
    actors = [
        (name, a["state"], a["address"], str(a["pid"] or ""), str(a["restarts"]), *_doing(a))
        for name, a in _actors(stats)
    ]
    recent = [
        (f"{datetime.fromtimestamp(n['time_s'], UTC):%Y-%m-%d %H:%M:%S}", n["what"], n["detail"])
        for n in stats.get("recent", ())
    ]
    latency = [
        (stage.replace("_", " "), _time(seen["p50_s"]), _time(seen["p95_s"]), f"{seen['count']:,}")
        for stage, seen in stats["latency"].items()
    ]
    unsettled = _weights(stats, "updating", "failed")
    queue: list[tuple[str, ...]] = []
    cached: list[tuple[str, ...]] = []
    if cache is not None:  # there is none while the router restarts
        rate = (
            f"{router['rows_per_encoder_s']:,.0f} rows/s" if router["rows_per_encoder_s"] else "-"
        )
        counts = (f"{router[name]:,}" for name in ("preparing", "encoding", "admitted_cost"))
        queue = [(*counts, _size(router["admitted_bytes"]), rate)]
        spared = cache["hits"] + cache["joined"]
        share = f"{spared / (spared + cache['misses']):.0%}" if spared + cache["misses"] else "-"
        counts = (
            f"{cache[name]:,}" for name in ("hits", "joined", "misses", "evictions", "entries")
        )
        cached = [(share, *counts, f"{_size(cache['bytes'])} of {_size(cache['max_bytes'])}")]
    return [
        Section("Actors", ("actor", "state", "node", "pid", "restarts", "memory", ""), actors),
        *([Section("Weights", ("state", "version", ""), unsettled)] if unsettled else []),
        Section("Queue", ("preparing", "encoding", "rows", "size", "one encoder"), queue),
        Section(
            "Cache", ("hit rate", "hits", "joined", "misses", "evicted", "images", "size"), cached
        ),
        Section("Latency", ("stage", "median", "95th percentile", "of the latest"), latency),
        Section("Recent failures", ("UTC", "what", ""), recent),
    ]


def _actors(stats: Stats) -> list[tuple[str, Stats]]:
    roles = ("preprocessor", "encoder", "engine", "listener")
    others = (
        (f"{role} {actor['index']}", actor) for role in roles for actor in stats.get(f"{role}s", ())
    )
    return [("router", stats["router"]), *others]


def _doing(actor: Stats) -> tuple[str, str]:
    return _size(actor["memory_bytes"]) if "memory_bytes" in actor else "", _work(actor)


def _work(actor: Stats) -> str:
    if actor["state"] != "ready":
        return actor.get("behind") or actor["last_failure"] or ""
    if actor.get("asleep") or actor.get("paused"):
        return "asleep" if actor["asleep"] else "paused"
    if "graph_runs" in actor:
        runs = f"{actor['graph_runs']:,} graph and {actor['eager_runs']:,} eager runs"
        return f"{runs} ({actor['eager_reason']})" if actor["eager_reason"] else runs
    if "kv_cache_share" in actor:
        queue = f"{actor['running']:,} requests, of which {actor['waiting']:,} wait"
        return f"{queue}; KV cache {actor['kv_cache_share']:.0%} full; {actor['requests']:,} in all"
    if "in_flight" in actor:
        return f"{actor['in_flight']:,} requests"
    if "images_decoded" in actor:
        return f"{actor['images_decoded']:,} images"
    return f"{actor['batches']:,} batches" if "batches" in actor else ""


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _size(nbytes: int) -> str:
    return ByteSize(nbytes).human_readable(separator=" ")
