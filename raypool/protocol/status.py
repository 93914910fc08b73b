"""What each actor reports about itself, and the events that it counts for the supervisor."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

_MAX_OBSERVATIONS = 100_000
MAX_NOTES = 10
GraphState: TypeAlias = Literal["ready", "compiling", "off", "failed"]
ReplicaState: TypeAlias = Literal[
    "starting", "ready", "unresponsive", "dead", "waiting", "draining"
]


@dataclass(frozen=True)
class Process:
    """Where an actor runs: its process id, its Ray node and its GPUs."""

    pid: int
    node: str
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class GraphStatus:
    """Whether an encoder has graphs, and how often it has run with and without them."""

    graph_runs: int = 0
    eager_runs: int = 0
    graphs: GraphState = "off"
    eager_reason: str | None = None


class ActorStatus(TypedDict, total=False):
    """What every actor reports, and what the supervisor adds about the actor's replica.

    These records are the JSON of /v1/pool, whose fields docs/api.md describes. An actor that has
    died or has yet to answer has only the supervisor's fields.
    """

    busy_s: float
    """How long the current step has been running. A large value shows a stuck actor."""
    memory_bytes: int

    index: int
    pid: int | None
    node: str | None
    gpus: list[str]
    address: str
    state: ReplicaState | Literal["behind"]
    behind: str | None
    restarts: int
    last_failure: str | None


class PreprocessorStatus(ActorStatus, total=False):
    """A preprocessor's entry in /v1/pool."""

    images_decoded: int


class EncoderStatus(ActorStatus, total=False):
    """An encoder's entry in /v1/pool."""

    graph_runs: int
    eager_runs: int
    graphs: GraphState
    eager_reason: str | None
    weight_bytes: int | None
    asleep: bool


class EngineStatus(ActorStatus, total=False):
    """An engine's entry in /v1/pool."""

    requests: int
    running: int
    waiting: int
    kv_cache_share: float
    prompt_tokens: int
    tokens: int
    preemptions: int
    images_encoded: int
    images_copied: int
    bytes_copied: int
    region_bytes: int
    weight_bytes: int
    paused: bool
    asleep: bool


class ListenerStatus(ActorStatus, total=False):
    """A listener's entry in /v1/pool."""

    in_flight: int


class CacheStatus(TypedDict):
    """What the cache holds, and its hits and misses."""

    hits: int
    covered: int
    """Of the hits, those that an engine's own caches covered. The others only the pool saved."""
    rows_saved: int
    """The embedding tokens that only the pool's cache kept a tower from making."""
    misses: int
    joined: int
    entries: int
    bytes: int
    max_bytes: int
    evictions: int
    pixels_bytes: int
    files_bytes: int


class RouterStatus(ActorStatus, total=False):
    """The router's entry in /v1/pool. Its first two fields move to the top level there."""

    images_encoded: int
    cache: CacheStatus
    images_encoded_in_engines: int
    images_encoded_twice: int
    left_to_engines: int
    batches: int
    rows_encoded: int
    preparing: int
    encoding: int
    waiters: int
    queued_cost: int
    ahead_bytes: int
    admitted_cost: int
    admitted_bytes: int
    rows_per_encoder_s: float | None
    rungs: list[int]
    max_batch_cost: int


class WeightsStatus(TypedDict):
    """Which weights the pool serves, and how the update under way is going."""

    state: str
    detail: str | None
    version: str
    updates: int
    tower: str | None


class ThroughputStatus(TypedDict):
    """What the engines have done in the last ten seconds."""

    requests_per_s: float
    prompt_tokens_per_s: float
    generated_tokens_per_s: float


class PoolStatus(TypedDict):
    """The answer of GET /v1/pool and of `Pool.stats`."""

    name: str
    model: str
    served_model_name: str
    healthy: bool
    draining: bool
    images_decoded: int
    images_encoded: int | None
    cache: CacheStatus | None
    """`None` while the router is being replaced."""
    tower_seconds_saved: float | None
    """An estimate from the encoders' recent speed, or `None` until that has been measured."""
    throughput: ThroughputStatus
    weights: WeightsStatus
    adapters: list[str]
    latency: dict[str, dict[str, float]]
    router: RouterStatus
    preprocessors: list[PreprocessorStatus]
    encoders: list[EncoderStatus]
    engines: list[EngineStatus]
    listeners: list[ListenerStatus]
    recent: list[dict[str, Any]]


class Note(NamedTuple):
    """A failure, for an operator to see."""

    time_s: float
    what: str
    detail: str


@dataclass
class Events:
    """The counts, observations and notes that a process collects for the supervisor's metrics."""

    counts: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """The counts, keyed by a metric's name and its labels."""
    observations: deque[tuple[float, tuple[str, ...]]] = field(
        default_factory=lambda: deque(maxlen=_MAX_OBSERVATIONS)
    )
    notes: deque[Note] = field(default_factory=lambda: deque(maxlen=MAX_NOTES))

    def count(self, *metric: str, by: int = 1) -> None:
        self.counts[metric] += by

    def observe(self, value: float, *metric: str) -> None:
        self.observations.append((value, metric))

    def note(self, time_s: float, what: str, detail: str) -> None:
        self.notes.append(Note(time_s, what, detail))

    def take(self) -> "Events":
        taken, empty = replace(self), Events()
        self.counts, self.observations, self.notes = empty.counts, empty.observations, empty.notes
        return taken
