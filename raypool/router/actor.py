"""The router's Ray actor."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray.actor import ActorHandle

from raypool.config import Config
from raypool.protocol.encoder import BatchLimits
from raypool.protocol.media import Key, Modality, TowerVersion
from raypool.protocol.status import Events, RouterStatus
from raypool.router.policy.affinity import Affinity
from raypool.router.policy.budgets import Budgets
from raypool.router.records import ClientRecords, EngineAssignments
from raypool.router.router import Router, RouterReport
from raypool.router.workers import Workers
from raypool.runtime.service import Service

Actors = Sequence[ActorHandle]


class RouterActor(Service):
    """Hosts the `Router`. Front ends call it by channel, and the supervisor by these methods."""

    @property
    def served(self) -> Sequence[object]:
        return self._router, self._assignments, self._clients

    async def start(
        self,
        config: Config,
        budgets: Budgets,
        limits: BatchLimits,
        preprocessors: Actors,
        encoders: Actors,
        engines_encode: bool = False,
    ) -> None:
        affinity = Affinity()
        self._workers = Workers(config, budgets, limits, preprocessors, encoders, affinity)
        self._workers.engines.can_encode = engines_encode
        self._assignments = EngineAssignments(affinity, self._workers.store.is_evicted)
        self._clients = ClientRecords(self._workers.store)
        self._router = Router(config, budgets, self._workers)

    async def warm(self, files: list[Any], width: int) -> dict[Key, Modality]:
        return await self._router.warm(files, width)

    async def set_workers(
        self,
        preprocessors: Actors,
        encoders: Actors,
        tower: TowerVersion = "",
        is_asleep: bool = False,
        hosts: Mapping[ActorHandle, int] | None = None,
        engines: Mapping[int, ActorHandle] | None = None,
    ) -> None:
        """Set the router's workers. The encoders given must be awake and have this `tower`.

        `hosts` maps each encoder that shares an engine's GPU to the index of that engine.
        """
        self._workers.set_tower(tower)
        self._router.backlog.is_asleep = is_asleep
        self._workers.set_actors(preprocessors, encoders, hosts or {}, engines or {})

    async def is_using(self, encoder: ActorHandle) -> bool:
        return self._workers.is_using(encoder)

    async def events(self) -> Events:
        return self._router.events()

    async def report(self) -> RouterReport:
        return self._router.report()

    async def status(self) -> RouterStatus:
        return {**await super().status(), **self._router.status()}
