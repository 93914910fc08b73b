"""The pool's Prometheus metrics. They are summed in the supervisor, so they outlive any actor."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from statistics import quantiles
from typing import Any

from prometheus_client import Counter, Histogram, Metric, Summary, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from raypool.protocol.status import MAX_NOTES, Events, Note, PoolStatus

STAGES = ("fetch", "preprocess", "queue", "encode", "first_token")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_HTTP_SECONDS = 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5
_RECENT = 1000
_STATUSES = ("200", "400", "401", "408", "413", "429", "500", "501", "502", "503", "504")
_COUNTERS = {
    "cache_hits": ("Items whose embeddings were cached, or were not needed.",),
    "cache_covered": ("Of the hits, those that an engine's own caches covered, as in stock vLLM.",),
    "rows_saved": ("Embedding tokens that only the pool's cache kept a tower from making.",),
    "cache_misses": ("Images that had to be encoded.",),
    "cache_joins": ("Images that another request was having encoded.",),
    "cache_evictions": ("Items whose embeddings were evicted.",),
    "images_encoded": ("Images that reached a tower.",),
    "images_encoded_in_engines": ("Of those, the images that an engine's own tower encoded.",),
    "images_encoded_twice": ("Images that an engine began just as another tower did.",),
    "rows_encoded": ("Embedding tokens that encoders made.",),
    "padding_rows": ("Embedding tokens by which batches were padded to their buckets.",),
    "batches": ("Batches that encoders ran.",),
    "retries": ("Generations that began again after their engine was lost.",),
    "restarts": ("Actors that were replaced.", "role"),
    "responses": ("HTTP responses to POST requests.", "status"),
}
_GAUGES = {
    "cache_bytes": ("cache", "bytes", "The size of the cached embeddings."),
    "cache_max_bytes": ("cache", "max_bytes", "The budget for cached embeddings."),
    "cache_entries": ("cache", "entries", "Items with cached embeddings."),
    "cache_pixels_bytes": ("cache", "pixels_bytes", "The size of the cached pixels."),
    "admitted_cost": ("router", "admitted_cost", "Embedding tokens admitted and not yet encoded."),
    "admitted_bytes": ("router", "admitted_bytes", "The size of the admitted files and pixels."),
    "encoder_rows_per_second": (
        "router",
        "rows_per_encoder_s",
        "One busy encoder's tokens a second.",
    ),
}


class Metrics:
    """Sums the events of all processes, and renders them for /metrics and /v1/pool."""

    def __init__(self, roles: Iterable[str]) -> None:
        own: dict[str, Any] = {"namespace": "raypool", "registry": None}
        self._own: dict[str, Any] = {
            name: Counter(name, help, labels, **own) for name, (help, *labels) in _COUNTERS.items()
        }
        self._own["stage_seconds"] = Histogram(
            "stage_seconds", "Time in each stage.", ["stage"], buckets=_SECONDS, **own
        )
        tenths = [n / 10 for n in range(1, 11)]
        self._own["batch_fill"] = Histogram(
            "batch_fill", "A batch's share of the budget.", buckets=tenths, **own
        )
        self._own |= _http_metrics()
        # Create each series at 0, so that Prometheus's `rate` shows its first event.
        for name, labels in {
            "stage_seconds": STAGES,
            "restarts": roles,
            "responses": _STATUSES,
        }.items():
            for label in labels:
                self._own[name].labels(label)
        self._recent = defaultdict[str, deque[float]](lambda: deque(maxlen=_RECENT))
        self._notes = defaultdict[bool, deque[Note]](lambda: deque(maxlen=MAX_NOTES))
        """Notes of replacements have their own queue, so that later failures do not push them
        out."""

    def record(self, events: Events) -> None:
        for metric, count in events.counts.items():
            self._series(*metric).inc(count)
        for value, metric in events.observations:
            self._series(*metric).observe(value)
            if metric[0] == "stage_seconds":
                self._recent[metric[1]].append(value)
        for note in events.notes:
            self._notes[note.what.endswith("replaced")].append(note)

    def recent(self) -> list[dict[str, Any]]:
        """The recent failures, latest first."""
        notes = (note for kind in self._notes.values() for note in kind)
        return [note._asdict() for note in sorted(notes, reverse=True)]

    def _series(self, name: str, *labels: str) -> Any:
        return self._own[name].labels(*labels) if labels else self._own[name]

    def latency(self) -> dict[str, dict[str, float]]:
        """The median and the 95th percentile of each stage's latest observations."""
        seen = {stage: [*self._recent[stage]] for stage in STAGES if self._recent[stage]}
        cuts = {
            s: quantiles(v * 2 if len(v) == 1 else v, n=20, method="inclusive")
            for s, v in seen.items()
        }
        return {s: {"count": len(seen[s]), "p50_s": c[9], "p95_s": c[18]} for s, c in cuts.items()}

    def exposition(
        self,
        stats: PoolStatus,
        engines: Mapping[str, list[Metric]],
        actors: Mapping[str, list[Metric]],
    ) -> bytes:
        """`engines` has vLLM's metrics by the engine's index, and `actors` each process's."""
        own = (family for metric in self._own.values() for family in metric.collect())
        theirs = *_merged("engine", engines), *_merged("actor", actors)
        return generate_latest(_Families([*own, *_of_now(stats), *theirs]))


def _http_metrics() -> dict[str, Any]:
    """The HTTP metrics of `vllm serve`, with its names, labels and buckets."""
    kinds: dict[str, tuple[Any, str, list[str]]] = {
        "http_requests": (Counter, "HTTP requests.", ["method", "status", "handler"]),
        "http_request_size_bytes": (Summary, "The declared size of requests.", ["handler"]),
        "http_response_size_bytes": (Summary, "The declared size of responses.", ["handler"]),
        "http_request_duration_highr_seconds": (
            partial(Histogram, buckets=(*_HTTP_SECONDS, 7.5, 10, 30, 60)),
            "The time for a response.",
            [],
        ),
        "http_request_duration_seconds": (
            partial(Histogram, buckets=(0.1, 0.5, 1)),
            "The time for a response, by route.",
            ["method", "handler"],
        ),
    }
    return {name: kind(name, *about, registry=None) for name, (kind, *about) in kinds.items()}


class _Families(list[Metric]):
    def collect(self) -> Iterator[Metric]:
        for family in self:
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family


def _of_now(stats: Mapping[str, Any]) -> Iterator[Metric]:
    meaning = "1 if every role has an actor and the pool is not draining."
    yield GaugeMetricFamily("raypool_healthy", meaning, stats["healthy"])
    has_failed = stats["weights"]["state"] == "failed"
    yield GaugeMetricFamily("raypool_weights_failed", "1 after a failed update.", has_failed)
    meaning = "The time that the pool's cache has saved the towers, at their recent speed."
    yield GaugeMetricFamily(
        "raypool_tower_seconds_saved", meaning, stats["tower_seconds_saved"] or 0
    )
    for name, (section, key, help) in _GAUGES.items():
        yield GaugeMetricFamily(f"raypool_{name}", help, (stats[section] or {}).get(key) or 0)
    ready = GaugeMetricFamily("raypool_actors_ready", "Actors that serve.", labels=["role"])
    wanted = GaugeMetricFamily(
        "raypool_actors_wanted", "Actors that should serve.", labels=["role"]
    )
    roles = {role: stats[f"{role}s"] for role in ("preprocessor", "encoder", "engine", "listener")}
    for role, actors in (roles | {"router": [stats["router"]]}).items():
        ready.add_metric([role], sum(actor["state"] == "ready" for actor in actors))
        wanted.add_metric([role], sum(actor["state"] != "draining" for actor in actors))
    runs = CounterMetricFamily(
        "raypool_encoder_runs", "Forward passes.", labels=["encoder", "mode"]
    )
    for encoder in stats["encoders"]:
        for mode in ("graph", "eager"):
            runs.add_metric([str(encoder["index"]), mode], encoder.get(f"{mode}_runs", 0))
    yield from (ready, wanted, runs)


def _merged(name: str, processes: Mapping[str, list[Metric]]) -> Iterable[Metric]:
    """Merge several processes' metrics. A label of this name tells the processes apart."""
    merged: dict[str, Metric] = {}
    for process, families in processes.items():
        for family in families:
            label = {name: process}
            samples = [s._replace(labels=s.labels | label) for s in family.samples]
            family.samples = []
            merged.setdefault(family.name, family).samples += samples
    return merged.values()
