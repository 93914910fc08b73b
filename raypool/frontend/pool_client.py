"""A front end's connection to its pool."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import Context, ContextVar
from typing import Any, TypeVar, TypeVarTuple
from uuid import uuid4

from ray.actor import ActorHandle

from raypool.config import RecoveryConfig
from raypool.errors import (
    DeadlineError,
    LostError,
    OverloadedError,
    RaypoolError,
    UnavailableError,
    gave_up_waiting,
)
from raypool.lru import LruCache
from raypool.protocol.media import LAYOUTS_BYTES, Layout
from raypool.protocol.pool import Roster
from raypool.protocol.status import Events
from raypool.router.client import RouterClient
from raypool.router.policy.blame import Suspicion
from raypool.runtime.calls import call, submit
from raypool.supervisor.actor import Supervisor

T = TypeVar("T")
Args = TypeVarTuple("Args")
SYNC_EVERY_S = 1
_PAUSE_S = 0.1
_CLOSING = "the server is shutting down, and this request outlasted server.drain_timeout_s"
_is_patient = ContextVar("is_patient", default=False)


@contextlib.contextmanager
def waiting_for_room() -> Iterator[None]:
    """Have the block's requests wait out an overload, in a front end that refuses others."""
    token = _is_patient.set(True)
    try:
        yield
    finally:
        _is_patient.reset(token)


class PoolClient:
    """Tracks which actors serve now (the roster), and retries steps while actors are replaced."""

    def __init__(
        self, supervisor: ActorHandle, roster: Roster, config: RecoveryConfig, waits: bool
    ) -> None:
        """With `waits`, a request waits out an overload instead of being refused."""
        self.supervisor, self.roster, self.config = supervisor, roster, config
        self.events = Events()
        self.layouts = LruCache[Layout](LAYOUTS_BYTES)
        """The layouts of the items that this front end has served, to save calls to the router."""
        self.in_flight = 0
        """The number of requests that a drain must wait for."""
        self._id, self._waits = uuid4().hex, waits
        self._router = RouterClient(roster.router)
        self._refreshing: asyncio.Task[None] | None = None
        self._interrupts: set[Callable[[RaypoolError], None]] = set()
        self._syncing = asyncio.create_task(self._keep_in_sync())

    @property
    def waits(self) -> bool:
        """Whether the current request waits out an overload instead of being refused."""
        return self._waits or _is_patient.get()

    @property
    def router(self) -> RouterClient:
        if self._router.router != self.roster.router:
            self._router = RouterClient(self.roster.router)
        return self._router

    async def ask(self, method: Callable[[Supervisor, *Args], Awaitable[T]], *args: *Args) -> T:
        """Call a method of the supervisor."""
        return await call(submit(self.supervisor, method, *args), "supervisor")

    async def ask_router(self, method: Callable[[Any, *Args], Awaitable[T]], *args: *Args) -> T:
        """Call a method that the router serves, and call again if the router is being replaced."""
        return await self.retry(lambda: self.router.channel.call(method, *args), "the router")

    async def sync(self, check: bool = False) -> None:
        """Send metrics to the supervisor, and update the roster.

        With `check`, the supervisor first checks every actor.
        """
        report = self._id, self.roster.version, self.in_flight, self.events.take()
        roster = await self.ask(Supervisor.sync, *report, check)
        if roster is not None and roster.version > self.roster.version:
            self.roster = roster
            for interrupt in self._interrupts if roster.closing else ():
                interrupt(UnavailableError(_CLOSING))

    async def report(self, suspicion: Suspicion) -> None:
        """Report a request that may have crashed an engine, before its client gets the error."""
        await self.ask(Supervisor.suspect, suspicion)
        await self.sync()

    async def refresh(self) -> None:
        """Check the actors and update the roster after a failure. Callers share one check."""

        async def check() -> None:
            await asyncio.sleep(_PAUSE_S)
            await self.sync(check=True)

        if self._refreshing is None or self._refreshing.done():
            # In the caller's context, the task would keep that request's files alive.
            self._refreshing = asyncio.create_task(check(), context=Context())
        await asyncio.shield(self._refreshing)

    async def retry(self, step: Callable[[], Awaitable[T]], what: str) -> T:
        """Repeat a step while an actor or an object that it needs is lost, or the pool is full.

        The router detects a step that has stalled. So `wait_timeout_s` counts only the time between
        tries here, and no time while encoders sleep. A full pool is not stuck, so a wait for room
        may last until `request_timeout_s`.
        """
        config, began_s = self.config, time.monotonic()
        waited_s = 0.0
        while True:
            try:
                return await step()
            except LostError:
                if waited_s >= config.wait_timeout_s:
                    raise gave_up_waiting(what, config.wait_timeout_s) from None
                lost_at_s = time.monotonic()
                await self.refresh()
                waited_s = 0 if self.roster.is_asleep else waited_s + time.monotonic() - lost_at_s
            except OverloadedError as error:
                if not self.waits:
                    raise
                if time.monotonic() - began_s > config.request_timeout_s:
                    limit = f"recovery.request_timeout_s ({config.request_timeout_s:g})"
                    raise DeadlineError(f"the pool had no room within {limit}") from error
                await asyncio.sleep(error.retry_after_s)

    @contextlib.contextmanager
    def calling_at_limit(
        self, began_s: float | None, interrupt: Callable[[RaypoolError], None]
    ) -> Iterator[None]:
        """During the block, call `interrupt` when a drain times out, or at the request's deadline.

        `began_s` is when the request began. Without it, only the drain applies.
        """
        if self.roster.closing:
            raise UnavailableError(_CLOSING)
        limit_s, timer = self.config.request_timeout_s, None

        def expire() -> None:
            cause = f"not finished within recovery.request_timeout_s ({limit_s:g})"
            interrupt(DeadlineError(cause))

        if began_s is not None:
            left_s = began_s + limit_s - time.monotonic()
            timer = asyncio.get_running_loop().call_later(left_s, expire)
        self._interrupts.add(interrupt)
        try:
            yield
        finally:
            self._interrupts.discard(interrupt)
            if timer is not None:
                timer.cancel()

    @contextlib.asynccontextmanager
    async def limited(self, began_s: float | None = None) -> AsyncIterator[None]:
        """Interrupt the block with the error of `calling_at_limit`."""
        errors: list[RaypoolError] = []

        def interrupt(error: RaypoolError) -> None:
            errors.append(error)
            if not limit.expired():
                limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                with self.calling_at_limit(began_s, interrupt):
                    yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise errors.pop() from None

    def close(self) -> None:
        self._syncing.cancel()
        self._router.close()

    async def _keep_in_sync(self) -> None:
        while True:
            with contextlib.suppress(UnavailableError):  # requests get this error themselves
                await self.sync()
            await asyncio.sleep(SYNC_EVERY_S)
