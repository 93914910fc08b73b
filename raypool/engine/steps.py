"""Decides how many tokens of long prompts an engine prefills in a step, and who may go first.

A step of many tokens uses the device best, but every stream and every short request waits for its
end. So steps are short while there is someone to wait, and whole otherwise.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import inf
from typing import NamedTuple

from raypool.protocol.engine import SHORT_TOKENS
from raypool.router.policy.admission import Ratio

LATELY_S = 5
"""For this long after a short request has come, another one is expected."""
LEAST_CHUNK = 64
"""The fewest tokens of long prompts that a short step takes. vLLM applies the same limit to short
prompts, so with a lower one, even a one-line question would need two steps."""
_UNMEASURED_TOKENS = 512
_SLOWDOWN = 1.5
"""A short step takes up to this many times as long as a step without a long prompt. On a GPU, a
small step mostly waits for the weights to be read, and this gives about the chunk that fills that
wait."""
_NEARLY_FREE = 1.25
"""The largest recent chunk doubles if its step takes at most this many times as long. On a GPU a
small chunk costs next to nothing, so its time per token would never show that a larger one fits."""
_MOST_STEPS = 32
"""A backlog is divided among at most this many steps, so that it cannot grow for ever."""
_MEASURED_STEPS = 64
"""Enough steps to outlast a burst of work in an encoder that shares the GPU."""


class _Step(NamedTuple):
    seconds: float
    tokens: int
    long_tokens: int


class StepPlanner:
    """Measures an engine's steps, and sizes the next one."""

    def __init__(self) -> None:
        self.token_s = Ratio()
        """The average time for a token of a long prompt."""
        self.short_until_s = -inf
        """Until when short requests count as having come lately."""
        self._plain_s = deque[float](maxlen=_MEASURED_STEPS)
        self._chunked = deque[_Step](maxlen=_MEASURED_STEPS)
        self._may_pass: dict[str, int] = {}
        """For each long request that has not finished its prefill: the tokens that may pass it."""

    def add(self, request_id: str, tokens: int, now_s: float) -> None:
        """Record a new request, with the number of its tokens that no cache covers."""
        if tokens > SHORT_TOKENS:
            self.add_long(request_id, tokens)
        else:
            self.short_until_s = now_s + LATELY_S

    def add_long(self, request_id: str, tokens: int) -> None:
        self._may_pass[request_id] = tokens

    def remove(self, request_id: str) -> None:
        self._may_pass.pop(request_id, None)

    def is_long(self, request_id: str) -> bool:
        return request_id in self._may_pass

    def let_pass(self, request_id: str, tokens: int) -> bool:
        """Whether a short request of this size may go before this request. If so, count it.

        A long request lets no more tokens pass than it has itself, so its wait at most doubles.
        """
        if self._may_pass.get(request_id, 0) < tokens:
            return False
        self._may_pass[request_id] -= tokens
        return True

    def measured(self, seconds: float, tokens: int, long_tokens: int) -> None:
        """Record a step's time, its tokens, and how many of those belonged to long prompts."""
        if not long_tokens:
            self._plain_s.append(seconds)
        elif long_tokens >= LEAST_CHUNK:
            self._chunked.append(_Step(seconds, tokens, long_tokens))
            self.token_s.add(seconds, tokens)

    def short_step(self, backlog: int, streams: Iterable[int], now_s: float) -> int:
        """The tokens of long prompts for a short step, when `backlog` such tokens wait.

        `streams` has the number of tokens that each running stream had to prefill.
        """
        fitting = self._fitting_tokens()
        # Long requests would lose more by each other's slow prefill than they gain in smoothness.
        if now_s >= self.short_until_s and all(tokens > SHORT_TOKENS for tokens in streams):
            fitting = max(fitting, SHORT_TOKENS)
        # A power of two, which fits the engine's graphs and does not change with every step.
        return 1 << max(LEAST_CHUNK, fitting, backlog // _MOST_STEPS).bit_length() - 1

    @property
    def is_chunk_costly(self) -> bool:
        """Whether even the smallest chunk makes a step too long, as it does on a CPU."""
        return self._fitting_tokens() < LEAST_CHUNK

    def _fitting_tokens(self) -> int:
        """The chunk that would fit a short step, judging by the recent steps."""
        if not self._plain_s or not self._chunked:
            return _UNMEASURED_TOKENS
        plain_s = _quickest(self._plain_s)
        token_s = _quickest([step.seconds / step.tokens for step in self._chunked])
        largest = max(self._chunked, key=lambda step: (step.long_tokens, -step.seconds))
        doubled = 2 * largest.long_tokens if largest.seconds <= _NEARLY_FREE * plain_s else 0
        return max(doubled, int(_SLOWDOWN * plain_s / token_s))


def _quickest(times_s: Sequence[float]) -> float:
    """The shortest time that two steps in a row kept to.

    Another process may have slowed the other steps. And one step alone proves nothing: with async
    scheduling, the step after a pause on the host seems to take almost no time.
    """
    return min(map(max, pairwise(times_s)), default=times_s[0])
