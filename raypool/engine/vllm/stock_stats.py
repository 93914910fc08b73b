"""Makes an engine report what stock vLLM reports: its line of throughput, and its media's hits."""

import logging

from vllm.v1.metrics import loggers
from vllm.v1.metrics.stats import MultiModalCacheStats


def show_throughput_line() -> None:
    """Let this notice through, as actors show only warnings. Call it before `AsyncLLM` starts."""
    logger = logging.getLogger(loggers.__name__)
    if logger.getEffectiveLevel() == logging.WARNING:
        logger.setLevel(logging.INFO)
        for handler in logging.getLogger("vllm").handlers:
            handler.setLevel(min(handler.level, logging.INFO))


class MediaHits:
    """Stands in for the counts of vLLM's processor cache, whose work the pool does."""

    def __init__(self) -> None:
        self._stats = MultiModalCacheStats()

    def record(self, items: int, new: int) -> None:
        if items:
            self._stats.record(items, items - new)

    def take(self) -> MultiModalCacheStats:
        taken, self._stats = self._stats, MultiModalCacheStats()
        return taken
