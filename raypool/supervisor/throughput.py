"""The pool's recent requests and tokens a second, from its engines' counters."""

from collections import Counter, deque
from collections.abc import Iterable

from raypool.protocol.status import EngineStatus, ThroughputStatus

_WINDOW_S, _QUIET_S = 10, 3
_COUNTERS = "requests", "prompt_tokens", "tokens"


class Throughput:
    """Follows the engines' counters, each of which starts again at 0 when its engine does."""

    def __init__(self) -> None:
        self._last: dict[tuple[int, int, str], int] = {}
        self._totals = Counter[str]()
        self._samples = deque[tuple[float, Counter[str]]]()

    def sample(self, engines: Iterable[EngineStatus], now_s: float) -> None:
        counts: dict[tuple[int, int, str], int] = {
            (engine["index"], engine["restarts"], name): value
            for engine in engines
            for name, value in engine.items()
            if name in _COUNTERS and isinstance(value, int)
        }
        for key, value in counts.items():
            self._totals[key[-1]] += max(0, value - self._last.get(key, value))
        self._last = counts
        self._samples.append((now_s, self._totals.copy()))
        while now_s - self._samples[0][0] > _WINDOW_S:
            self._samples.popleft()

    @property
    def is_busy(self) -> bool:
        """Whether any engine has taken a request or made a token in the last few seconds."""
        last_s, last = self._samples[-1] if self._samples else (0, None)
        return any(totals != last for at_s, totals in self._samples if last_s - at_s <= _QUIET_S)

    def status(self) -> ThroughputStatus:
        def per_s(name: str) -> float:
            if len(self._samples) < 2:
                return 0
            (first_s, first), (last_s, last) = self._samples[0], self._samples[-1]
            return round((last[name] - first[name]) / (last_s - first_s), 2)

        return {
            "requests_per_s": per_s("requests"),
            "prompt_tokens_per_s": per_s("prompt_tokens"),
            "generated_tokens_per_s": per_s("tokens"),
        }
