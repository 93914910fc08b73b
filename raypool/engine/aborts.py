"""The aborts that an engine has heard of, for requests that reach it only afterwards."""

from collections.abc import Iterable
from math import inf

from raypool.lru import Ledger

_MAX_IDS = 100_000


class Aborts:
    def __init__(self) -> None:
        self._at_s = Ledger[float](_MAX_IDS)
        self._all_at_s = -inf

    def add(self, request_ids: Iterable[str] | None, now_s: float) -> None:
        """`None` stands for every request."""
        if request_ids is None:
            self._all_at_s = now_s
        for request_id in request_ids or ():
            self._at_s.put(request_id, now_s, 1)

    def covers(self, request_id: str, began_s: float) -> bool:
        """A request that began after its abort is another one, under the same id."""
        at_s = self._at_s.peek(request_id)
        return began_s <= max(self._all_at_s, -inf if at_s is None else at_s)
