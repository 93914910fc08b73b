"""The pool's Prometheus metrics. They are summed in the supervisor, so they outlive any actor."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from statistics import quantiles
from typing import Any

from prometheus_client import Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from raypool.protocol.status import MAX_NOTES, Events, Note, PoolStatus

STAGES = ("fetch", "preprocess", "queue", "encode", "first_token")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_RECENT = 1000
_STATUSES = ("200", "400", "408", "413", "429", "500", "501", "502", "503", "504")
_COUNTERS = {
    "cache_hits": ("Items whose embeddings were cached, or were not needed.",),
    "cache_misses": ("Images that had to be encoded.",),
    "cache_joins": ("Images that another request was having encoded.",),
    "cache_evictions": ("Items whose embeddings were evicted.",),
    "images_encoded": ("Images that reached a tower.",),
    "rows_encoded": ("Embedding tokens that were encoded.",),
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
            self._recent[metric[-1]].append(value)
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

    def exposition(self, stats: PoolStatus, engines: Mapping[int, list[Metric]]) -> bytes:
        own = (family for metric in self._own.values() for family in metric.collect())
        return generate_latest(_Families([*own, *_of_now(stats), *_merged(engines)]))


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


def _merged(engines: Mapping[int, list[Metric]]) -> Iterable[Metric]:
    """Merge the engines' vLLM metrics. The `engine` label tells them apart, as in data parallel."""
    merged: dict[str, Metric] = {}
    for index, families in engines.items():
        for family in families:
            label = {"engine": str(index)}
            samples = [s._replace(labels=s.labels | label) for s in family.samples]
            family.samples = []
            merged.setdefault(family.name, family).samples += samples
    return merged.values()
