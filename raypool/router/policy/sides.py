"""Whether a new item is encoded by an encoder actor, or by the tower of its request's engine."""

from dataclasses import dataclass

from raypool.router.policy.admission import Ratio

_INTERACTIVE_STALL, _IDLE_STALL = 10, 0.1
"""How many seconds of a request's own wait are as bad as one second in which its engine stands
still. A stall hurts far more if streams run or short requests keep coming. Otherwise it holds up
only a request that happens to come next."""
_MOST_UNTIMED = 32


class Trips:
    """The time that calls to idle encoders have spent outside the tower.

    Only an item that goes to an encoder is timed. So one slow trip, such as a pool's first, could
    send every later item to the engines and never be corrected. `is_due` prevents that.
    """

    def __init__(self) -> None:
        self._token_s = Ratio()
        self._most_tokens = self._untimed = 0

    def add(self, seconds: float, tokens: int) -> None:
        self._token_s.add(seconds, tokens)
        self._most_tokens, self._untimed = max(self._most_tokens, tokens), 0

    def note_untimed(self) -> None:
        """Count an item that was left to an engine."""
        self._untimed += 1

    def is_due(self, tokens: int) -> bool:
        """Whether an idle encoder should take this item, as the timings say too little about it."""
        return tokens > 2 * self._most_tokens or self._untimed >= _MOST_UNTIMED

    def seconds(self, tokens: int) -> float | None:
        """The time to expect. A small item's trip is mostly fixed costs, so it is not scaled up."""
        token_s = self._token_s.value
        return None if token_s is None else token_s * min(tokens, self._most_tokens)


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
