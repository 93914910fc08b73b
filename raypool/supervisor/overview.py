"""A pool at a glance: the tables that `raypool status` prints, and the status page at /."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from html import escape
from typing import Any

from pydantic import ByteSize

Stats = Mapping[str, Any]

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1rem; margin: 1.75rem 0 .25rem }
p { margin: .25rem 0; opacity: .7; overflow-wrap: anywhere }
div { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid #8884 }
th { font-weight: 400; opacity: .7 } td:not(:last-child), th { white-space: nowrap }
.healthy, .ready { color: light-dark(#137333, #6dd58c) }
.degraded, .draining, .starting, .waiting, .behind, .updating {
  color: light-dark(#9a5b00, #f2bb55) }
.down, .dead, .unresponsive, .failed { color: light-dark(#c5221f, #ff8a80) }
"""


@dataclass(frozen=True)
class Section:
    """One table of the overview."""

    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def condition(stats: Stats) -> str:
    if not stats["healthy"]:
        return "draining" if stats["draining"] else "down"
    whole = all(actor["state"] in ("ready", "draining") for _, actor in _actors(stats))
    return "healthy" if whole and not _weights(stats, "failed") else "degraded"


def _weights(stats: Stats, *states: str) -> list[tuple[str, ...]]:
    """The row of the Weights table, or no row unless the weights are in one of these states."""
    weights = stats["weights"]
    if weights["state"] not in states:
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
        for n in stats["recent"]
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
            f"{router['rows_per_encoder_s']:,.0f} tokens/s" if router["rows_per_encoder_s"] else "-"
        )
        counts = (f"{router[name]:,}" for name in ("preparing", "encoding", "admitted_cost"))
        queue = [(*counts, _size(router["admitted_bytes"]), rate)]
        counts = (f"{cache[name]:,}" for name in ("evictions", "entries"))
        cached = [(*counts, f"{_size(cache['bytes'])} of {_size(cache['max_bytes'])}")]
    rates = [tuple(f"{rate:,.1f}" for rate in stats["throughput"].values())]
    return [
        Section("Actors", ("actor", "state", "node", "pid", "restarts", "memory", ""), actors),
        *([Section("Weights", ("state", "version", ""), unsettled)] if unsettled else []),
        Section(
            "Queue", ("preparing", "encoding", "embedding tokens", "size", "one encoder"), queue
        ),
        Section("Throughput", ("requests/s", "prompt tokens/s", "generated tokens/s"), rates),
        _reuse(stats),
        Section("Cache", ("evicted", "images", "size"), cached),
        Section("Latency", ("stage", "median", "95th percentile", "of the latest"), latency),
        Section("Recent failures", ("UTC", "what", ""), recent),
    ]


def _reuse(stats: Stats) -> Section:
    """Where the items' embeddings came from. The hit rate leaves out what engines covered."""
    header = "engines' own caches", "pool's cache", "joined", "encoders", "engines' towers"
    section = Section("Embeddings came from", (*header, "pool's hit rate", "tower time saved"), [])
    if (cache := stats["cache"]) is None:
        return section
    saved, in_engines = (
        cache["hits"] - cache["covered"],
        stats["router"]["images_encoded_in_engines"],
    )
    counts = (
        cache["covered"],
        saved,
        cache["joined"],
        stats["images_encoded"] - in_engines,
        in_engines,
    )
    asked, seconds = saved + cache["joined"] + cache["misses"], stats["tower_seconds_saved"]
    gains = f"{saved / asked:.0%}" if asked else "-", "-" if seconds is None else _time(seconds)
    return replace(section, rows=[(*(f"{count:,}" for count in counts), *gains)])


def _actors(stats: Stats) -> list[tuple[str, Stats]]:
    roles = ("preprocessor", "encoder", "engine", "listener")
    others = ((f"{role} {actor['index']}", actor) for role in roles for actor in stats[f"{role}s"])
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


def status_page(stats: Stats) -> str:
    """The page at /. It has no script and loads nothing."""
    state, name = condition(stats), escape(stats["name"])
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><meta http-equiv="refresh" content="3">'
        f'<link rel="icon" href="data:,"><title>raypool: {state}</title><style>{_STYLE}</style>'
        f'<h1>raypool is <span class="{state}">{state}</span></h1>'
        f"<p>{escape(stats['served_model_name'])}, in the pool &ldquo;{name}&rdquo;</p>"
        + "".join(map(_table, sections(stats)))
    )


def _table(section: Section) -> str:
    def cell(column: str, text: str) -> str:
        colour = f' class="{escape(text)}"' if column == "state" else ""
        return f"<td{colour}>{escape(text)}</td>"

    header = "".join(f"<th>{escape(column)}</th>" for column in section.header)
    rows = "".join(f"<tr>{''.join(map(cell, section.header, row))}</tr>" for row in section.rows)
    table = f"<div><table><tr>{header}</tr>{rows}</table></div>" if rows else "<p>Nothing yet.</p>"
    return f"<h2>{section.title}</h2>{table}"
