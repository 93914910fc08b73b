"""Collects what the router must know of an engine: its load, and the items that it has begun."""

import asyncio
import time
from collections import deque

from raypool.engine.vllm.core_messages import Busy, CoreSocket, Message
from raypool.protocol.engine import BegunItem, EngineLoad, EngineNews

_LOAD_EVERY_S = 0.05
"""The least time between two reports of a changed load. A begun item is reported at once."""
_MAX_UNREAD = 1000


class NewsDesk:
    """Answers the router's call as soon as there is something new."""

    def __init__(self, core: CoreSocket) -> None:
        self._busy, self._told_s = Busy(), 0.0
        self._begun = deque[BegunItem](maxlen=_MAX_UNREAD)
        self._has_news = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        core.listeners.append(self._hear)

    def note_begun(self, item: BegunItem) -> None:
        self._begun.append(item)
        self._has_news.set()

    def _hear(self, message: Message) -> None:
        if isinstance(message, Busy):
            self._busy, delay_s = message, self._told_s + _LOAD_EVERY_S - time.monotonic()
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(delay_s, self._has_news.set)

    async def next(self, is_first: bool) -> EngineNews:
        """Wait for news. A router's first call returns at once, and ends its predecessor's call."""
        if is_first:
            self._has_news.set()
        await self._has_news.wait()
        self._has_news.clear()
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._told_s = None, time.monotonic()
        tokens, token_s, short_until_s = self._busy
        news = EngineNews(EngineLoad(tokens, token_s, short_until_s - self._told_s), [*self._begun])
        self._begun.clear()
        return news
