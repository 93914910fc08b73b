"""One replica of a role, which outlives its actors, and the health of its latest actor."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, TypeVarTuple

from ray import ObjectRef
from ray.actor import ActorHandle

from raypool.errors import ConfigError, RaypoolError, StartupError
from raypool.protocol.status import ActorStatus, ReplicaState
from raypool.runtime.actor import Actor
from raypool.runtime.calls import call, submit
from raypool.supervisor.launcher import Instance
from raypool.supervisor.policy.placement import Placement
from raypool.supervisor.roles import Role
from raypool.training.state import CATCHING_UP, Behind

logger = logging.getLogger(__name__)
T = TypeVar("T")
Args = TypeVarTuple("Args")
_STATUS_TIMEOUT_S = 10


@dataclass(eq=False)
class Replica:
    """A place for one actor of a role. When the actor dies, a new one takes the same place."""

    role: Role
    index: int
    placement: Placement
    instance: Instance | None = None
    """The latest actor, dead or alive."""
    state: ReplicaState = "starting"
    holds_devices: bool = True
    """Whether `instance` holds the placement's devices now."""
    restarts: int = 0
    last_failure: str | None = None
    status: ActorStatus = field(default_factory=ActorStatus)
    info: Any = None
    """What the latest actor's `start` returned."""
    behind: Behind | None = None
    is_asleep: bool = False
    _heard_at_s: float = 0
    _missed_at_s: float = 0

    @property
    def name(self) -> str:
        return f"{self.role.name} {self.index}"

    @property
    def actor(self) -> ActorHandle:
        assert self.instance is not None
        return self.instance.actor

    @property
    def is_running(self) -> bool:
        return self.state in ("ready", "unresponsive")

    async def call(self, method: Callable[[Any, *Args], Awaitable[T]], *args: *Args) -> T:
        return await call(submit(self.actor, method, *args), self.name)

    async def call_to_start(self, method: Callable[[Any, *Args], Awaitable[T]], *args: *Args) -> T:
        """Like `call`, but a failure becomes a `StartupError` that names the replica."""
        try:
            return await self.call(method, *args)
        except ConfigError:
            raise
        except RaypoolError as error:
            raise StartupError(f"{self.name} failed to start: {error}") from None

    def begin_serving(self) -> None:
        self.state = "ready"
        self._heard_at_s = time.monotonic()

    def fail(self, cause: str) -> None:
        self.state = "dead"
        self.last_failure = cause
        self.status = {}
        self.holds_devices = self.is_asleep = False

    async def check(self, stuck_after_s: float) -> None:
        """Ask the actor for its status, and mark it dead if it has died or is stuck."""
        if not self.is_running:
            return
        instance = self.instance
        status: ActorStatus | None = None
        try:
            async with asyncio.timeout(min(_STATUS_TIMEOUT_S, stuck_after_s)):
                status = await call(submit(self.actor, Actor.status), self.role.name)
            cause = None
        except TimeoutError:
            cause = self._judge_silence(stuck_after_s)
        except RaypoolError as error:
            cause = str(error)
        if self.instance is not instance or not self.is_running:  # another check has judged it
            return
        if status and status.get("busy_s", 0) >= stuck_after_s:
            cause = f"one step took longer than recovery.stuck_after_s ({stuck_after_s:g})"
        if cause:
            self.fail(cause)
        elif status is None:
            self.state = "unresponsive"
        else:
            self.status = status
            self.begin_serving()

    def describe(self) -> ActorStatus:
        """The replica's entry in /v1/pool."""
        process = self.instance.process if self.instance else None
        behind = self.behind.cause if self.behind and self.state == "ready" else None
        return {
            "index": self.index,
            "pid": process.pid if process else None,
            "node": process.node if process else None,
            "gpus": [*process.gpus] if process else [],
            "address": self.placement.node.address,
            "state": "behind" if behind else self.state,
            "behind": behind,
            "restarts": self.restarts,
            "last_failure": self.last_failure,
            **self.status,
        }

    def _judge_silence(self, stuck_after_s: float) -> str | None:
        """Return why to replace an actor that has missed an answer, or `None` to keep waiting."""
        now_s, grace_s = time.monotonic(), self.role.silence_grace_s
        if now_s - self._heard_at_s >= stuck_after_s:
            return f"it was silent for recovery.stuck_after_s ({stuck_after_s:g})"
        if self.state == "ready":
            self._missed_at_s = now_s
        elif grace_s is not None and now_s - self._missed_at_s > grace_s:
            return f"it was silent for {now_s - self._heard_at_s:.0f} s"
        return None


@dataclass(frozen=True)
class Incarnation:
    """One actor of a replica, which implements training's `LiveActor`.

    Once the actor is dead or replaced, this object no longer changes the replica.
    """

    replica: Replica
    instance: Instance

    @property
    def index(self) -> int:
        return self.replica.index

    @property
    def is_alive(self) -> bool:
        return self.replica.instance is self.instance and self.replica.is_running

    async def call(self, method: Callable[[Any, *Args], Awaitable[T]], *args: *Args) -> T:
        return await call(self.submit(method, *args), self.replica.name)

    def submit(self, method: Callable[[Any, *Args], Awaitable[object]], *args: *Args) -> ObjectRef:
        return submit(self.instance.actor, method, *args)

    def fail(self, cause: str) -> None:
        if self.is_alive:
            self.replica.fail(cause)

    def set_behind(self, behind: Behind | None) -> None:
        if self.is_alive:
            self.replica.behind = behind
            if behind and behind != CATCHING_UP:
                name = self.replica.name.capitalize()
                logger.warning("%s gets no requests: %s", name, behind.cause)

    def set_asleep(self, is_asleep: bool) -> None:
        if self.is_alive:
            self.replica.is_asleep = is_asleep
