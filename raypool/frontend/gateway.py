"""The actor whose front end serves `Client`s."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from ray.actor import ActorHandle

from raypool.config import Config
from raypool.frontend.remote_calls import RemoteCalls
from raypool.protocol.status import ListenerStatus
from raypool.runtime.service import Service
from raypool.supervisor.launcher import Listening

if TYPE_CHECKING:
    from raypool.frontend.frontend import Frontend


class Gateway(Service):
    """A listener without a port. A pool that has no listeners starts some for its first client."""

    _frontend: "Frontend"

    @property
    def served(self) -> Sequence[object]:
        return (RemoteCalls(self._frontend),)

    async def import_early(self, config: Config | None = None) -> None:
        await self._on_thread(import_module, "raypool.frontend.frontend")

    async def start(self, supervisor: ActorHandle, listening: Listening, is_alone: bool) -> None:
        await self.import_early()
        from raypool.frontend.frontend import Frontend

        self._frontend = await Frontend.connect(supervisor)

    async def status(self) -> ListenerStatus:
        return {**await super().status(), "in_flight": self._frontend.pool.in_flight}
