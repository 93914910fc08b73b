"""Keeps every slot of the pool filled: starts its actor, watches it, and replaces it."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from ray.actor import ActorHandle

from raypool.control.launcher import Fleet, survey
from raypool.control.replica import Slot
from raypool.core.events import Events
from raypool.core.ladder import Ladder
from raypool.core.placement import Placement, Seat, place_one
from raypool.errors import ConfigError, RaypoolError, ShortfallError, StartupError
from raypool.router.router import Router
from raypool.rpc.actor import Actor, call
from raypool.types import Resolved
from raypool.workers.encoder import Encoder
from raypool.workers.engine import Engine
from raypool.workers.preprocessor import Preprocessor

logger = logging.getLogger(__name__)
ROLES: dict[str, type[Actor]] = {
    kind.__name__.lower(): kind for kind in (Router, Preprocessor, Encoder, Engine)
}
TICK_S = 1
_MAX_BACKOFF_S = 60


@dataclass(frozen=True)
class Roster:
    """The actors that a front end may call now."""

    version: int = 0
    router: ActorHandle | None = None
    engines: dict[int, ActorHandle] = field(default_factory=dict)
    draining: bool = False


class Crew:
    resolved: Resolved
    ladder: Ladder

    def __init__(self) -> None:
        self.slots: dict[str, list[Slot]] = {role: [] for role in ROLES}
        self.events = Events()
        self.draining = False
        self._fleet, self._roster = Fleet(), Roster()
        self._keepers: dict[Slot, asyncio.Task[None]] = {}

    def __iter__(self) -> Iterator[Slot]:
        return (slot for slots in self.slots.values() for slot in slots)

    def serving(self, role: str) -> list[Slot]:
        return [slot for slot in self.slots[role] if slot.state == "ready"]

    def workers(self) -> list[list[ActorHandle]]:
        """The router's: preprocessors and encoders."""
        return [[s.actor for s in self.serving(role)] for role in ("preprocessor", "encoder")]

    @property
    def roster(self) -> Roster:
        router = next((slot.actor for slot in self.slots["router"] if slot.is_running), None)
        engines = {slot.index: slot.actor for slot in self.serving("engine")}
        now = Roster(self._roster.version, router, engines, self.draining)
        if now != self._roster:
            self._roster = replace(now, version=now.version + 1)
        return self._roster

    async def create(self, placement: Placement) -> None:
        await (fleet := self._fleet).create(placement)
        seated = {
            "router": zip([placement.router], [fleet.router], strict=True),
            "preprocessor": zip(placement.preprocessors, fleet.preprocessors, strict=True),
            "encoder": zip(placement.encoders, fleet.encoders, strict=True),
            "engine": zip(placement.engines, fleet.engines, strict=True),
        }
        for role, pairs in seated.items():
            self.slots[role] = [Slot(role, index, *pair) for index, pair in enumerate(pairs)]

    async def start(self, slot: Slot) -> Any:
        """Load a seated actor. Returns what it reports."""
        args: list[Any] = [self.resolved]
        if slot.role == "router":
            args = [self.resolved.config, self.ladder, *self.workers()]
        elif slot.role == "engine":
            args.append(await self._free_gpu_share(slot))
        info = await step(slot, slot.actor.start.remote(*args))
        slot.begin_serving()
        return info

    async def check(self) -> None:
        """One that is known to be silent is left to its keeper, so that nobody waits for it."""
        stuck_after_s = self.resolved.config.recovery.stuck_after_s
        await asyncio.gather(*(s.check(stuck_after_s) for s in self if s.state == "ready"))

    def keep_all(self) -> None:
        for slot in self:
            if slot not in self._keepers and slot.state != "draining":
                self._keepers[slot] = asyncio.create_task(self._keep(slot))

    def add_encoder(self) -> None:
        encoders = self.slots["encoder"]
        index = next(i for i in count() if i not in {slot.index for slot in encoders})
        encoders.append(Slot("encoder", index, encoders[0].seat, state="waiting"))
        self.keep_all()

    async def remove_encoder(self, slot: Slot) -> None:
        """It finishes its batches first. Its rows stay cached, as the router owns them."""
        self._keepers.pop(slot).cancel()
        slot.state, (router,) = "draining", self.slots["router"]
        if slot.member is not None:
            with contextlib.suppress(RaypoolError, TimeoutError):
                async with asyncio.timeout(self.resolved.config.recovery.stuck_after_s):
                    while await call(router.actor.is_using.remote(slot.actor), "router"):
                        await asyncio.sleep(TICK_S)
            await self._fleet.dismiss(slot.actor)
        self.slots["encoder"].remove(slot)

    async def stop(self) -> None:
        for keeper in self._keepers.values():
            keeper.cancel()
        await self._fleet.stop()

    async def _keep(self, slot: Slot) -> None:
        while True:
            await slot.check(self.resolved.config.recovery.stuck_after_s)
            if slot.state == "dead":
                logger.warning("Replacing %s: %s", slot.name, slot.last_failure)
                slot.restarts += 1
                self.events.count("restarts", slot.role)
            if not slot.is_running:
                await self._fill(slot)
            await asyncio.sleep(TICK_S)

    async def _fill(self, slot: Slot) -> None:
        """Until it succeeds, since nodes and model hubs come back."""
        for failures in count():
            if slot.member is not None:
                await self._fleet.dismiss(slot.actor)
            try:
                slot.seat = await self._find_seat(slot)
                slot.state = "starting"
                host = engine.member if (engine := self._host(slot)) else None
                slot.member = await self._fleet.seat(ROLES[slot.role], slot.name, slot.seat, host)
                slot.is_seated = True
                self._move_guests(slot)
                async with asyncio.timeout(self.resolved.config.recovery.start_timeout_s):
                    await self.start(slot)
                return
            except Exception as error:
                slot.fail(str(error) or "it did not start within recovery.start_timeout_s")
                logger.warning("Could not start %s: %s", slot.name, slot.last_failure)
                await asyncio.sleep(min(_MAX_BACKOFF_S, 2**failures))

    async def _find_seat(self, slot: Slot) -> Seat:
        while True:
            nodes = await asyncio.to_thread(survey)
            if host := self._host(slot):
                if host.is_seated and host.seat.node in nodes:
                    return replace(slot.seat, node=host.seat.node)
            else:
                others = (s for s in self.slots[slot.role] if s is not slot)
                peers = [s.seat for s in others if s.state not in ("dead", "waiting")]
                with contextlib.suppress(ShortfallError):
                    return place_one(slot.role, self.resolved.config, nodes, slot.seat, peers)
            slot.state = "waiting"
            await asyncio.sleep(TICK_S)

    # Encoders that share an engine's GPU

    def _host(self, slot: Slot) -> Slot | None:
        return self.slots["engine"][slot.seat.beside[0]] if slot.seat.beside else None

    def _guests(self, engine: Slot) -> list[Slot]:
        return [slot for slot in self.slots["encoder"] if self._host(slot) is engine]

    def _move_guests(self, engine: Slot) -> None:
        """Ray may have given the new engine other GPUs than the old one had."""
        for guest in self._guests(engine):
            assert engine.member and guest.member and guest.seat.beside
            here, there = guest.member.process, engine.member.process
            is_beside = (here.node, *here.gpus) == (there.node, there.gpus[guest.seat.beside[1]])
            if not is_beside and guest.state != "dead":
                self._fleet.kill(guest.actor)

    async def _free_gpu_share(self, engine: Slot) -> float:
        """The engine takes what its guests leave, and vLLM's profiling fails if they still load."""
        shares = [1.0]
        for guest in self._guests(engine):
            while True:
                if guest.state == "ready":
                    with contextlib.suppress(RaypoolError):
                        shares.append(await call(guest.actor.free_gpu_share.remote(), guest.name))
                        break
                await asyncio.sleep(TICK_S)
        return min(shares)


async def step(slot: Slot, ref: Any) -> Any:
    """A call that is part of starting."""
    try:
        return await call(ref, slot.name)
    except ConfigError:
        raise
    except RaypoolError as error:
        raise StartupError(f"{slot.name} failed to start: {error}") from None
