"""Keeps the encoders on the engines' version of the tower, and asleep when those are."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

from raypool.errors import RaypoolError
from raypool.protocol.encoder import EncoderInfo
from raypool.protocol.media import TowerVersion
from raypool.runtime.calls import call
from raypool.supervisor.launcher import Instance
from raypool.supervisor.replica import Replica
from raypool.supervisor.replicas import Replicas
from raypool.training.members import RETRY_AFTER_S, Member

_ROUTER_TIMEOUT_S = 3
"""The router hears it again each second, and until then no engine takes its old rows."""


@dataclass
class _Held:
    """By one encoder."""

    tower: TowerVersion
    checksum: str
    retry_at_s: float = field(default=0, compare=False)

    def lacks(self, wanted: "_Held") -> bool:
        """And may try to load it now."""
        return self.checksum != wanted.checksum and self.retry_at_s <= time.monotonic()


class Towers:
    def __init__(self, replicas: Replicas, first: EncoderInfo) -> None:
        self._replicas, self._first = replicas, first
        self._held: dict[Instance, _Held] = {}
        self._told: object = None

    async def follow(self, source: Member | None) -> None:
        """`source` is an engine with the agreed weights, if one can be asked for them now.

        No copy of the tower is kept, so it takes no room from rows and is never lost with a node.
        """
        encoders = self._replicas.by_role["encoder"]
        running = {r.instance: r for r in encoders if r.is_running and r.instance}
        self._held = {
            instance: self._held.get(instance) or _Held("", replica.info.tower_checksum)
            for instance, replica in running.items()
        }
        tower = self._replicas.desired.weights.tower
        wanted = _Held(tower, tower or self._first.tower_checksum)
        for instance, replica in running.items():
            if self._held[instance] != wanted:
                replica.behind = replica.behind or "it is being brought up to date"
            elif replica.behind:
                replica.behind = None
        await self._tell_router()
        written = None
        awake = (i for i, replica in running.items() if not self._replicas.should_sleep(replica))
        if source and self._first.tower_names and any(self._held[i].lacks(wanted) for i in awake):
            written = source.instance.actor.tower.remote(self._first.tower_names)
        await asyncio.gather(*(self._bring(*each, wanted, written) for each in running.items()))
        await self._tell_router()

    async def _bring(
        self, instance: Instance, replica: Replica, wanted: _Held, written: Any
    ) -> None:
        held, should_sleep = self._held[instance], self._replicas.should_sleep(replica)
        try:
            if should_sleep != replica.is_asleep:
                replica.is_asleep = True
                await call(instance.actor.set_asleep.remote(should_sleep), replica.name)
                replica.is_asleep = should_sleep
        except RaypoolError as error:
            if replica.instance is instance:
                replica.fail(f"it could not sleep or wake: {error}")
            return
        if held == wanted or should_sleep or held.retry_at_s > time.monotonic():
            return
        if held.checksum == wanted.checksum:
            written = None
        elif written is None:
            replica.fall_behind("it lacks the tower's current weights, and no engine can give them")
            return
        self._held[instance] = _Held("", "unknown", time.monotonic() + RETRY_AFTER_S)
        try:
            loading = instance.actor.load_tower.remote(wanted.tower, wanted.checksum, written)
            await call(loading, replica.name)
        except RaypoolError as error:  # it is tried again, unless the encoder has died
            if replica.instance is instance:
                replica.fall_behind(f"it could not load the tower's current weights: {error}")
        else:
            if replica.instance is instance:
                self._held[instance], replica.behind = wanted, None

    async def _tell_router(self) -> None:
        replicas, routers = self._replicas, self._replicas.serving("router")
        news = [r.instance for r in routers], replicas.workers(), replicas.desired.weights.tower
        if news != self._told:
            self._told = news
            for router in routers:
                with contextlib.suppress(RaypoolError, TimeoutError):
                    async with asyncio.timeout(_ROUTER_TIMEOUT_S):
                        await call(replicas.tell_router(router), router.name)
