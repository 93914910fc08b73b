"""Keeps every replica of the pool running: starts its actor, watches it, and replaces it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import ray
from ray.actor import ActorHandle

from raypool.config import Config
from raypool.errors import ConfigError, RaypoolError, ShortfallError, StartupError
from raypool.protocol.encoder import BatchLimits
from raypool.protocol.engine import GpuShares, Neighbours
from raypool.protocol.pool import ResolvedModel, Roster
from raypool.protocol.status import Events
from raypool.protocol.training import WEIGHTS
from raypool.router.policy.blame import Suspects
from raypool.router.policy.budgets import Budgets
from raypool.runtime.calls import call
from raypool.supervisor.launcher import ROLES, Launcher
from raypool.supervisor.nodes import NodeRequest, survey
from raypool.supervisor.policy.placement import Placement, PoolPlacement, demand_for_one, place_one
from raypool.supervisor.replica import Replica
from raypool.training.state import Desired

logger = logging.getLogger(__name__)
TICK_S = 1
_MAX_BACKOFF_S = 60
_EXCLUSIVE_GPU = (
    "Several of the pool's actors share a GPU, but that GPU is in EXCLUSIVE_PROCESS mode, which "
    "admits one process. Give each encoder a GPU of its own with `encoder.gpus: 1`, start NVIDIA's "
    "MPS, or run `nvidia-smi -c DEFAULT`."
)


class Replicas:
    resolved: ResolvedModel
    budgets: Budgets
    batch_limits: BatchLimits

    def __init__(self) -> None:
        self.by_role: dict[str, list[Replica]] = {role: [] for role in (*ROLES, "listener")}
        self.events = Events()
        self.draining = self.closing = False
        self.desired = Desired()
        self.suspects = Suspects()
        self.on_replaced: Callable[[], object] = lambda: None
        self._launcher, self._roster = Launcher(), Roster()
        self._keepers: dict[Replica, asyncio.Task[None]] = {}

    def __iter__(self) -> Iterator[Replica]:
        return (replica for group in self.by_role.values() for replica in group)

    def serving(self, role: str) -> list[Replica]:
        return [replica for replica in self.by_role[role] if replica.state == "ready"]

    def workers(self) -> list[list[ActorHandle]]:
        """The router's: preprocessors and encoders."""
        roles = map(self.serving, ("preprocessor", "encoder"))
        return [[s.actor for s in role if not (s.behind or s.is_asleep)] for role in roles]

    @property
    def is_asleep(self) -> bool:
        return any(replica.is_asleep for replica in self.by_role["encoder"])

    def tell_router(self, router: Replica) -> Any:
        tower = self.desired.weights.tower
        encoders = self.serving("encoder")
        hosts = {each.actor: host.index for each in encoders if (host := self._host(each))}
        return router.actor.set_workers.remote(*self.workers(), tower, self.is_asleep, hosts)

    @property
    def roster(self) -> Roster:
        router = next(
            (replica.actor for replica in self.by_role["router"] if replica.is_running), None
        )
        running = [replica for replica in self.by_role["engine"] if replica.is_running]
        stranded = {each.index: each.behind for each in running if each.behind and each.is_stranded}
        running = [replica for replica in running if not replica.behind]
        engines = {replica.index: replica.actor for replica in running}
        silent = frozenset(replica.index for replica in running if replica.state != "ready")
        now = Roster(
            self._roster.version,
            router,
            engines,
            silent,
            self.draining,
            self.closing,
            paused=frozenset(i for i, rest in self.desired.rests.items() if rest.is_resting),
            is_asleep=self.is_asleep,
            adapters=tuple(self.desired.adapters.values()),
            stranded=stranded,
            suspects=self.suspects.engines(time.monotonic()),
        )
        if now != self._roster:
            self._roster = replace(now, version=now.version + 1)
        return self._roster

    async def create(self, launcher: Launcher, whole: PoolPlacement, config: Config) -> None:
        self._launcher = launcher
        await launcher.create(whole, config)
        launched = {
            "router": zip([whole.router], [launcher.router], strict=True),
            "preprocessor": zip(whole.preprocessors, launcher.preprocessors, strict=True),
            "encoder": zip(whole.encoders, launcher.encoders, strict=True),
            "engine": zip(whole.engines, launcher.engines, strict=True),
            "listener": zip(whole.listeners, launcher.listeners, strict=True),
        }
        for role, pairs in launched.items():
            self.by_role[role] = [Replica(role, index, *pair) for index, pair in enumerate(pairs)]

    async def start(self, replica: Replica) -> Any:
        """Load a launched actor. Returns what it reports."""
        args: list[Any] = [self.resolved]
        if replica.role == "router":
            args = [self.resolved.config, self.budgets, self.batch_limits, *self.workers()]
        elif replica.role == "engine":
            args.append(await self._neighbours(replica))
        elif replica.role == "listener":
            is_alone = len(self.by_role["listener"]) == 1
            args = [ray.get_runtime_context().current_actor, self._launcher.listening, is_alone]
        if replica.placement.gpus or replica.placement.beside:
            await step(replica, replica.actor.check_gpu.remote())
        await self._check_model(replica)
        try:
            info = await step(replica, replica.actor.start.remote(*args))
        except StartupError as error:
            if await self._shares_an_exclusive_gpu(replica):
                raise StartupError(f"{_EXCLUSIVE_GPU}\n{error}") from None
            raise
        await self._check_model(replica)  # which may have changed while it loaded
        replica.info = info
        if replica.role in ("encoder", "engine"):
            replica.behind = "it is being brought up to date"
        replica.begin_serving()
        return info

    async def _check_model(self, replica: Replica) -> None:
        if self.resolved.files and replica.role not in ("router", "listener"):
            # A trainer may write over the files. Checksums then tell what each actor has loaded.
            with_weights = not (self.desired.weights.updates and self.resolved.uses_model_processor)
            await step(replica, replica.actor.check_model.remote(self.resolved, with_weights))

    async def check(self) -> None:
        """One that is known to be silent is left to its keeper, so that nobody waits for it."""
        stuck_after_s = self.resolved.config.recovery.stuck_after_s
        await asyncio.gather(*(s.check(stuck_after_s) for s in self if s.state == "ready"))

    def keep_all(self) -> None:
        for replica in self:
            if replica not in self._keepers and replica.state != "draining":
                self._keepers[replica] = asyncio.create_task(self._keep(replica))

    def add_encoder(self) -> None:
        encoders = self.by_role["encoder"]
        index = next(i for i in count() if i not in {replica.index for replica in encoders})
        encoders.append(Replica("encoder", index, encoders[0].placement, state="waiting"))
        self.keep_all()

    async def remove_encoder(self, replica: Replica) -> None:
        """It finishes its batches first. Its rows stay cached, as the router owns them."""
        self._keepers.pop(replica).cancel()
        replica.state, (router,) = "draining", self.by_role["router"]
        if replica.instance is not None:
            with contextlib.suppress(RaypoolError, TimeoutError):
                async with asyncio.timeout(self.resolved.config.recovery.stuck_after_s):
                    while await call(router.actor.is_using.remote(replica.actor), "router"):
                        await asyncio.sleep(TICK_S)
            await self._launcher.dismiss(replica.actor)
        self.by_role["encoder"].remove(replica)

    async def stop(self) -> None:
        for keeper in self._keepers.values():
            keeper.cancel()
        await self._launcher.stop()

    async def _keep(self, replica: Replica) -> None:
        while True:
            await replica.check(self.resolved.config.recovery.stuck_after_s)
            if replica.state == "dead":
                logger.warning("Replacing %s: %s", replica.name, replica.last_failure)
                replica.restarts += 1
                self.events.count("restarts", replica.role)
                self.events.note(
                    time.time(), f"{replica.name} replaced", replica.last_failure or ""
                )
            if not replica.is_running:
                await self._fill(replica)
            await asyncio.sleep(TICK_S)

    async def _fill(self, replica: Replica) -> None:
        """Until it succeeds, since nodes and model hubs come back."""
        for failures in count():
            if replica.instance is not None:
                await self._launcher.dismiss(replica.actor)
            try:
                while self._gpu_is_lent(replica):
                    replica.state = "waiting"
                    await asyncio.sleep(TICK_S)
                replica.placement = await self._find_placement(replica)
                replica.state = "starting"
                host = engine.instance if (engine := self._host(replica)) else None
                replica.instance = await self._launcher.launch(
                    self._launcher.class_of(replica.role), replica.name, replica.placement, host
                )
                replica.holds_devices = True
                self._move_guests(replica)
                async with asyncio.timeout(self.resolved.config.recovery.start_timeout_s):
                    await self.start(replica)
                self.on_replaced()
                return
            except Exception as error:
                replica.fail(str(error) or "it did not start within recovery.start_timeout_s")
                logger.warning("Could not start %s: %s", replica.name, replica.last_failure)
                await asyncio.sleep(min(_MAX_BACKOFF_S, 2**failures))

    async def _find_placement(self, replica: Replica) -> Placement:
        config, role, like = self.resolved.config, replica.role, replica.placement
        with contextlib.closing(NodeRequest()) as request:
            while True:
                nodes = await asyncio.to_thread(survey)
                if host := self._host(replica):
                    if host.holds_devices and host.placement.node in nodes:
                        return replace(like, node=host.placement.node)
                else:
                    others = (s for s in self.by_role[role] if s is not replica)
                    peers = [s.placement for s in others if s.state not in ("dead", "waiting")]
                    try:
                        return place_one(role, config, nodes, like, peers)
                    except ShortfallError:
                        request.renew([demand_for_one(role, config, like, nodes)])
                replica.state = "waiting"
                await asyncio.sleep(TICK_S)

    def _gpu_is_lent(self, replica: Replica) -> bool:
        """Starting on it would take the memory that a trainer is using."""
        if not (replica.placement.gpus or replica.placement.beside):
            return False
        if replica.role == "engine":
            return bool(self.desired.rests[replica.index].asleep)
        return self.should_sleep(replica)

    def should_sleep(self, encoder: Replica) -> bool:
        """With its engine, if it shares that one's GPU. Without a whole GPU, with the last one."""
        engines = [host] if (host := self._host(encoder)) else self.by_role["engine"]
        asleep = [WEIGHTS in self.desired.rests[engine.index].asleep for engine in engines]
        return encoder.placement.gpus < 1 and any(asleep) and all(asleep)

    # Encoders that share an engine's GPU

    def _host(self, replica: Replica) -> Replica | None:
        return (
            self.by_role["engine"][replica.placement.beside[0]]
            if replica.placement.beside
            else None
        )

    def _guests(self, engine: Replica) -> list[Replica]:
        return [replica for replica in self.by_role["encoder"] if self._host(replica) is engine]

    def _move_guests(self, engine: Replica) -> None:
        """Ray may have given the new engine other GPUs than the old one had."""
        for guest in self._guests(engine):
            assert engine.instance and guest.instance and guest.placement.beside
            here, there = guest.instance.process, engine.instance.process
            is_beside = (here.node, *here.gpus) == (
                there.node,
                there.gpus[guest.placement.beside[1]],
            )
            if not is_beside and guest.state != "dead":
                self._launcher.kill(guest.actor)

    async def _neighbours(self, engine: Replica) -> Neighbours:
        engines, node = self.by_role["engine"], engine.placement.node
        return Neighbours(
            index=engine.index,
            random_stream=engine.index + engine.restarts * len(engines),
            engines_on_node=sum(other.placement.node.id == node.id for other in engines),
            store_bytes=int(node.resources["object_store_memory"]),
            gpu=GpuShares.tightest([await self._gpu_shares(g) for g in self._guests(engine)]),
        )

    async def _gpu_shares(self, guest: Replica) -> tuple[int, GpuShares]:
        """It waits until the guest is ready, as vLLM's profiling fails beside one that loads."""
        assert guest.placement.beside is not None
        while True:
            if guest.state == "ready":
                with contextlib.suppress(RaypoolError):
                    shares = await call(guest.actor.gpu_shares.remote(), guest.name)
                    return guest.placement.beside[1], shares
            await asyncio.sleep(TICK_S)

    async def _shares_an_exclusive_gpu(self, replica: Replica) -> bool:
        """It is asked only after a failure, since MPS lets processes share such a GPU."""
        if self._guests(replica) or replica.placement.beside or 0 < replica.placement.gpus < 1:
            with contextlib.suppress(RaypoolError):
                return await call(replica.actor.has_exclusive_gpu.remote(), replica.name)
        return False


async def step(replica: Replica, ref: Any) -> Any:
    """A call that is part of starting."""
    try:
        return await call(ref, replica.name)
    except ConfigError:
        raise
    except RaypoolError as error:
        raise StartupError(f"{replica.name} failed to start: {error}") from None
