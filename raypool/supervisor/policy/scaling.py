"""How many encoders there should be."""

from collections import deque
from math import ceil

from raypool.config import ScalingConfig

BUSY_TO_GROW, BUSY_TO_SHRINK = 0.9, 0.7
"""The pool adds encoders if they would be busier than `BUSY_TO_GROW`. It removes encoders only if
the rest would be less busy than `BUSY_TO_SHRINK`."""


class Scaling:
    """Chooses the number of encoders, from `low` to `high`, by their recent load."""

    def __init__(self, config: ScalingConfig, low: int, high: int) -> None:
        self.target = self._low = low
        self._config, self._high = config, high
        self._rate: float | None = None
        self._needs: deque[tuple[float, float]] = deque()

    def observe(self, now_s: float, queued_cost: float, served: float, rate: float | None) -> int:
        """Record the load, and return the number of encoders that the pool should have.

        `served` is the pool's current throughput, and `rate` is one busy encoder's. Both are in
        embedding tokens per second.
        """
        config = self._config
        self._rate = rate = rate or self._rate  # a new router has yet to measure one
        if rate is None:
            return self.target
        # Enough encoders to keep up, and to clear the queue within the target.
        self._needs.append((now_s, (served + queued_cost / config.target_wait_s) / rate))
        longest_s = max(config.up_after_s, config.down_after_s)
        while len(self._needs) > 1 and self._needs[1][0] <= now_s - longest_s:
            self._needs.popleft()

        wanted = self.target
        if needs := self._throughout(now_s - config.up_after_s):
            wanted = max(wanted, ceil(min(needs) / BUSY_TO_GROW))
        if wanted == self.target and (needs := self._throughout(now_s - config.down_after_s)):
            wanted = min(wanted, ceil(max(needs) / BUSY_TO_SHRINK))
        if (wanted := min(self._high, max(self._low, wanted))) != self.target:
            self.target = wanted
            self._needs.clear()  # the next change needs evidence of its own
        return self.target

    def _throughout(self, since_s: float) -> list[float]:
        """The encoders needed at each observation since then. Empty if the history is shorter."""
        if self._needs[0][0] > since_s:
            return []
        return [need for at_s, need in self._needs if at_s >= since_s]
