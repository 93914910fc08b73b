"""One replica of a role, which outlives its actors, and the health of its latest one."""

import asyncio
import logging
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

from raypool.errors import RaypoolError
from raypool.runtime.calls import call
from raypool.supervisor.launcher import Instance
from raypool.supervisor.policy.placement import Placement

logger = logging.getLogger(__name__)
State: TypeAlias = Literal["starting", "ready", "unresponsive", "dead", "waiting", "draining"]
_STATUS_TIMEOUT_S = 10
_LISTENER_GRACE_S = 20
"""After its first missed answer. The kernel deals a frozen listener its share of connections."""


@dataclass(eq=False)
class Replica:
    role: str
    index: int
    placement: Placement
    instance: Instance | None = None
    """The latest, dead or alive."""
    state: State = "starting"
    holds_devices: bool = True
    """Whether `instance` is the one that holds the placement's devices now."""
    restarts: int = 0
    last_failure: str | None = None
    status: dict[str, Any] = field(default_factory=dict)
    info: Any = None
    """What its latest actor reported on starting."""
    behind: str | None = None
    """Why it is not in the roster, though it runs: what it lacks of the desired state."""
    is_stranded: bool = False
    """It stays behind until a trainer acts, so no request should wait for it."""
    is_asleep: bool = False
    _heard_at: float = 0
    _missed_at: float = 0

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"

    @property
    def actor(self) -> Any:
        assert self.instance is not None
        return self.instance.actor

    @property
    def is_running(self) -> bool:
        return self.state in ("ready", "unresponsive")

    def begin_serving(self) -> None:
        self.state, self._heard_at = "ready", time.monotonic()

    def fall_behind(self, cause: str, is_stranded: bool = False) -> None:
        if cause != self.behind:
            logger.warning("%s stays out of the roster: %s", self.name.capitalize(), cause)
        self.behind = cause
        self.is_stranded = is_stranded

    def fail(self, cause: str) -> None:
        self.state, self.last_failure, self.status = "dead", cause, {}
        self.holds_devices = self.is_asleep = self.is_stranded = False

    async def check(self, stuck_after_s: float) -> None:
        """Ask the actor for its status, and judge it."""
        if not self.is_running:
            return
        instance, status, cause = self.instance, None, None
        try:
            async with asyncio.timeout(min(_STATUS_TIMEOUT_S, stuck_after_s)):
                status = await call(self.actor.status.remote(), self.role)
        except TimeoutError:
            if time.monotonic() - self._heard_at >= stuck_after_s:
                cause = f"it was silent for recovery.stuck_after_s ({stuck_after_s:g})"
            elif self.state == "ready":
                self._missed_at = time.monotonic()
            elif self.role == "listener" and time.monotonic() - self._missed_at > _LISTENER_GRACE_S:
                cause = f"it was silent for {time.monotonic() - self._heard_at:.0f} s"
        except RaypoolError as error:
            cause = str(error)
        if self.instance is not instance or not self.is_running:  # another check has judged it
            return
        if status and status.pop("state", None) == "dead":
            cause = "its core process died"
        elif status and status.get("busy_s", 0) >= stuck_after_s:
            cause = f"one step took longer than recovery.stuck_after_s ({stuck_after_s:g})"
        if cause:
            self.fail(cause)
        elif status is None:
            self.state = "unresponsive"
        else:
            self.status = status
            self.begin_serving()

    def describe(self) -> dict[str, Any]:
        process = asdict(self.instance.process) if self.instance else {"pid": None, "node": None}
        gpus = self.instance.process.gpus if self.instance else ()
        where = {"gpus": [*gpus], "address": self.placement.node.address}
        behind = self.behind if self.state == "ready" else None
        state = {"state": "behind" if behind else self.state, "behind": behind}
        health = {"restarts": self.restarts, "last_failure": self.last_failure}
        return {"index": self.index} | process | where | state | health | self.status
