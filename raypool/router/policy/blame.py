"""Which requests may have crashed an engine, so that none of them gets to crash another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from raypool.lru import LruCache

Progress: TypeAlias = Literal["prefilling", "decoding", "queued"]
Blame: TypeAlias = Literal["alone", "likely", "possible"]
"""How likely a request is to have caused a crash. `alone` means that the engine had no other."""
REMEMBERED_S = 600
_MAX_CRASHES = 2
_MAX_ABANDONED = 100_000


def share_blame(requests: Mapping[str, Progress]) -> dict[str, Blame]:
    """Blame a crashed engine's requests: those in prefill are likely, or else those in decode."""
    if len(requests) == 1:
        return dict.fromkeys(requests, "alone")
    likely = "prefilling" if "prefilling" in requests.values() else "decoding"
    return {name: "likely" if at == likely else "possible" for name, at in requests.items()}


@dataclass(frozen=True)
class Suspicion:
    """A front end's report that a request may have crashed its engine."""

    fingerprint: str
    engine: int
    crash: str
    """Identifies the crash, so that several copies of a request in one crash count once."""
    was_alone: bool


@dataclass
class _Record:
    engine: int | None = None
    crashes: set[str] = field(default_factory=set)
    until_s: float = 0


class Suspects:
    """The requests that failed in a crash, which are remembered because clients retry them."""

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

    Such a request may have hung its engine, which the pool takes minutes to detect. If the client
    sends the request again meanwhile, it must go to the same engine. The record is discarded as
    soon as the engine finishes its step, or the request is answered.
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
