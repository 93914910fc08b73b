"""Whether a new item is encoded by an encoder actor, or by the tower of its request's engine."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

_INTERACTIVE_STALL, _IDLE_STALL = 10, 0.1
"""How many seconds of a request's own wait are as bad as one second in which its engine stands
still. A stall hurts far more if streams run or short requests keep coming. Otherwise it holds up
only a request that happens to come next."""
_LEAST_TRIPS, _KEPT_TRIPS, _MOST_UNTIMED = 2, 4, 32


class Trips:
    """The time that calls to idle encoders have spent outside the tower, by the size of the batch.

    Only an item that goes to an encoder is timed. So one slow trip, such as a pool's first, could
    send every later item to the engines and never be corrected. To prevent that, the quickest of
    the last trips counts, and a trip that is due to be timed counts as free.
    """

    def __init__(self) -> None:
        self._token_s = defaultdict[int, deque[float]](lambda: deque(maxlen=_KEPT_TRIPS))
        self._untimed = Counter[int]()

    def add(self, seconds: float, tokens: int) -> None:
        self._token_s[size := _size_class(tokens)].append(seconds / tokens)
        self._untimed[size] = 0

    def note_untimed(self, tokens: int) -> None:
        """Count an item that was left to an engine."""
        self._untimed[_size_class(tokens)] += 1

    def seconds(self, tokens: int) -> float:
        timed = self._token_s[size := _size_class(tokens)]
        is_due = len(timed) < _LEAST_TRIPS or self._untimed[size] >= _MOST_UNTIMED
        return 0 if is_due else tokens * min(timed)


def _size_class(tokens: int) -> int:
    """Sizes are grouped by powers of 4, as a small item's trip is mostly fixed costs."""
    return tokens.bit_length() // 2


@dataclass(frozen=True)
class Costs:
    """What one item would take on either side, as estimated from recent measurements."""

    encoder_wait_s: float
    """Until an encoder would begin the item."""
    encoder_tower_s: float
    trip_s: float
    """The calls and copies that take the item through an encoder, and its embeddings back."""
    engine_wait_s: float
    """Until the engine has prefilled the prompts before this one."""
    engine_tower_s: float
    is_interactive: bool
    """Whether the engine has streams, or has had short requests lately."""


def prefers_engine(costs: Costs) -> bool:
    """Compare when the item's prefill could begin, plus the stall that it gives other requests.

    An encoder works while the request waits for its engine. The engine's tower runs afterwards.
    """
    encoded_s = costs.encoder_wait_s + costs.encoder_tower_s + costs.trip_s
    by_encoder_s = max(encoded_s, costs.engine_wait_s)
    stall = _INTERACTIVE_STALL if costs.is_interactive else _IDLE_STALL
    return costs.engine_wait_s + costs.engine_tower_s * (1 + stall) < by_encoder_s
