"""Which requests may have crashed an engine, so that none of them gets to crash another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from raypool.lru import LruCache

Progress: TypeAlias = Literal["prefilling", "decoding", "queued"]
Blame: TypeAlias = Literal["alone", "likely", "possible"]
"""`alone` is for the only request that the engine had."""
REMEMBERED_S = 600
_MAX_CRASHES = 2
_MAX_ABANDONED = 100_000


def share_blame(requests: Mapping[str, Progress]) -> dict[str, Blame]:
    """The likely causes are the requests in their first steps, or else those in any step."""
    if len(requests) == 1:
        return dict.fromkeys(requests, "alone")
    likely = "prefilling" if "prefilling" in requests.values() else "decoding"
    return {name: "likely" if at == likely else "possible" for name, at in requests.items()}


@dataclass(frozen=True)
class Suspicion:
    """A front end's word that a request has failed with its engine."""

    fingerprint: str
    engine: int
    crash: str
    """The same for all requests of one crash, so that copies of a request count once."""
    was_alone: bool


@dataclass
class _Record:
    engine: int | None = None
    crashes: set[str] = field(default_factory=set)
    until_s: float = 0


class Suspects:
    """The requests that were given up after a crash. Clients send those again by themselves."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def add(self, suspicion: Suspicion, now_s: float) -> None:
        self._records = self._current(now_s)
        record = self._records.setdefault(suspicion.fingerprint, _Record(suspicion.engine))
        record.crashes.add(suspicion.crash)
        record.until_s = now_s + REMEMBERED_S
        if suspicion.was_alone or len(record.crashes) >= _MAX_CRASHES:
            record.engine = None

    def engines(self, now_s: float) -> dict[str, int | None]:
        """By fingerprint, the one engine on which a request may run, or `None` if it is refused."""
        return {name: record.engine for name, record in self._current(now_s).items()}

    def _current(self, now_s: float) -> dict[str, _Record]:
        return {name: record for name, record in self._records.items() if now_s < record.until_s}


class Abandoned:
    """The requests whose clients have left, and the engine of each.

    Such a request may have hung its engine, which takes the pool minutes to find. Meanwhile the
    client sends it again, so it must return to that engine. Its record is discarded as soon as
    the engine ends that step, or the request is answered.
    """

    def __init__(self) -> None:
        self._records = LruCache[tuple[int, float]](_MAX_ABANDONED)

    def add(self, fingerprint: str, engine: int, now_s: float) -> None:
        self._records.put(fingerprint, (engine, now_s + REMEMBERED_S), 1)

    def discard(self, fingerprint: str) -> None:
        self._records.discard(fingerprint)

    def engine_of(self, fingerprint: str, now_s: float) -> int | None:
        engine, until_s = self._records.peek(fingerprint) or (None, 0)
        return engine if now_s < until_s else None
