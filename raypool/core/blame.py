"""Which requests may have crashed an engine, so that none of them gets to crash another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Progress: TypeAlias = Literal["prefilling", "decoding", "queued"]
Blame: TypeAlias = Literal["alone", "likely", "possible"]
"""`alone` is for the only request that the engine had."""
REMEMBERED_S = 600
_MAX_CRASHES = 2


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
