"""A front end's tie to its pool: which actors serve now, and patience while they are replaced."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar
from uuid import uuid4

from ray.actor import ActorHandle

from raypool.config import RecoveryConfig
from raypool.errors import DeadlineError, LostError, OverloadedError, UnavailableError
from raypool.lru import LruCache
from raypool.protocol.media import LAYOUTS_BYTES, Layout
from raypool.protocol.pool import Roster
from raypool.protocol.status import Events
from raypool.router.client import RouterClient
from raypool.router.policy.blame import Suspicion
from raypool.runtime.calls import call

T = TypeVar("T")
SYNC_EVERY_S = 1
_PAUSE_S = 0.1
_CLOSING = "the server is shutting down, and this request outlasted server.drain_timeout_s"


class PoolClient:
    def __init__(
        self, supervisor: ActorHandle, roster: Roster, config: RecoveryConfig, waits: bool
    ) -> None:
        """With `waits`, overload is a wait and not an error."""
        self.supervisor, self.roster, self.config = supervisor, roster, config
        self.events = Events()
        self.layouts = LruCache[Layout](LAYOUTS_BYTES)
        """Of the images that this front end has served. They need no call to the router."""
        self.in_flight = 0
        """Requests that a drain must wait for."""
        self._id, self.waits = uuid4().hex, waits
        self._router = RouterClient(roster.router)
        self._refreshing: asyncio.Task[None] | None = None
        self._limits: set[asyncio.Timeout] = set()
        self._waits: set[asyncio.Timeout] = set()
        self._syncing = asyncio.create_task(self._keep_in_sync())

    @property
    def router(self) -> RouterClient:
        if self._router.router != self.roster.router:
            self._router = RouterClient(self.roster.router)
        return self._router

    async def sync(self, check: bool = False) -> None:
        """Hand over the events and take the roster. With `check`, every actor is asked first."""
        report = self._id, self.roster.version, self.in_flight, self.events.take()
        roster = await call(self.supervisor.sync.remote(*report, check), "supervisor")
        if roster is not None and roster.version > self.roster.version:
            self.roster = roster
            for limit in self._limits if roster.closing else ():
                if not limit.expired():
                    limit.reschedule(0)

    async def report(self, suspicion: Suspicion) -> None:
        """Tell the pool of a request that may have crashed an engine, before its client hears."""
        await call(self.supervisor.suspect.remote(suspicion), "supervisor")
        await self.sync()

    async def refresh(self) -> None:
        """After a failure. The requests that met the same one share a single check."""

        async def check() -> None:
            await asyncio.sleep(_PAUSE_S)
            await self.sync(check=True)

        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(check())
        await asyncio.shield(self._refreshing)

    async def retry(
        self, step: Callable[[], Awaitable[T]], what: str, is_watched: bool = False
    ) -> T:
        """Repeat the step while something that it needs is lost, until the deadline.

        A full pool is not stuck, so only the whole request's deadline ends a wait for room.
        If the router `is_watched` over the step, the deadline holds only between the tries.
        """
        now, config = asyncio.get_running_loop().time, self.config
        began_s, lost_s = now(), 0.0
        try:
            async with self._patience() as deadline:
                while True:
                    try:
                        if is_watched:
                            deadline.reschedule(None)
                        return await step()
                    except LostError:
                        if is_watched:
                            lost_s = lost_s or now()
                            deadline.reschedule(lost_s + config.wait_timeout_s)
                        await self.refresh()
                    except OverloadedError as error:
                        if not self.waits:
                            raise
                        if now() - began_s > config.request_timeout_s:
                            limit = f"recovery.request_timeout_s ({config.request_timeout_s:g})"
                            raise DeadlineError(f"the pool had no room within {limit}") from error
                        deadline.reschedule(now() + error.retry_after_s + config.wait_timeout_s)
                        await asyncio.sleep(error.retry_after_s)
        except TimeoutError:
            limit = f"recovery.wait_timeout_s ({config.wait_timeout_s:g})"
            raise DeadlineError(f"gave up waiting for {what} after {limit}") from None

    @contextlib.asynccontextmanager
    async def _patience(self) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(self.config.wait_timeout_s) as deadline:
            self._waits.add(deadline)
            try:
                yield deadline
            finally:
                self._waits.discard(deadline)

    def _wait_out_sleep(self) -> None:
        """While encoders sleep, waiting for them is no failure."""
        later_s = asyncio.get_running_loop().time() + self.config.wait_timeout_s + SYNC_EVERY_S
        for deadline in self._waits if self.roster.is_asleep else ():
            if deadline.when() is not None and not deadline.expired():
                deadline.reschedule(later_s)

    @contextlib.asynccontextmanager
    async def limited(self, began_s: float | None = None) -> AsyncIterator[None]:
        """Ends with the drain's time, or at the deadline of a request that began then."""
        limit_s = self.config.request_timeout_s
        limit = asyncio.timeout(began_s and began_s + limit_s - time.monotonic())
        if self.roster.closing:
            raise UnavailableError(_CLOSING)
        try:
            async with limit:
                self._limits.add(limit)
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            if self.roster.closing:
                raise UnavailableError(_CLOSING) from None
            cause = f"not finished within recovery.request_timeout_s ({limit_s:g})"
            raise DeadlineError(cause) from None
        finally:
            self._limits.discard(limit)

    def close(self) -> None:
        self._syncing.cancel()
        self._router.close()

    async def _keep_in_sync(self) -> None:
        while True:
            with contextlib.suppress(UnavailableError):  # each request finds that out for itself
                await self.sync()
            self._wait_out_sleep()
            await asyncio.sleep(SYNC_EVERY_S)
