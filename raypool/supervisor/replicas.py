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

from raypool.config import RoleConfig
from raypool.encoders.actor import Encoder
from raypool.encoders.model_actor import ModelActor
from raypool.errors import RaypoolError, ShortfallError, StartupError
from raypool.protocol.encoder import BatchLimits
from raypool.protocol.engine import GpuShares, Neighbours
from raypool.protocol.pool import ResolvedModel, Roster
from raypool.protocol.status import Events
from raypool.router.actor import RouterActor
from raypool.router.policy.blame import Suspects
from raypool.router.policy.budgets import Budgets
from raypool.runtime.actor import Actor
from raypool.runtime.calls import call, submit
from raypool.runtime.environment import frontend_env
from raypool.supervisor.launcher import Launcher, Listening
from raypool.supervisor.nodes import NodeRequest, survey
from raypool.supervisor.policy.placement import (
    Placement,
    PoolPlacement,
    demand_for_one,
    gateway_count,
    place_one,
)
from raypool.supervisor.replica import Incarnation, Replica
from raypool.supervisor.roles import ENCODER, ENGINE, LISTENER, PREPROCESSOR, ROLES, ROUTER, Role
from raypool.training.state import CATCHING_UP, Desired, EncoderState, TowerWeights

logger = logging.getLogger(__name__)
TICK_S = 1
_MAX_BACKOFF_S = 60
_ROUTER_TIMEOUT_S = 3
"""How long to wait for the router to take an update. Giving up is safe: the router is told again
each second, and meanwhile no engine accepts its old embeddings."""
_EXCLUSIVE_GPU = (
    "Several of the pool's actors share a GPU, but that GPU is in EXCLUSIVE_PROCESS mode, which "
    "admits one process. Give each encoder a GPU of its own with `encoder.gpus: 1`, start NVIDIA's "
    "MPS, or run `nvidia-smi -c DEFAULT`."
)


class Replicas:
    """All of a pool's replicas. Each has a keeper: a task that replaces its actor when it dies."""

    resolved: ResolvedModel
    budgets: Budgets
    batch_limits: BatchLimits | None = None
    """`None` until the first encoders have started."""
    engines_encode = False
    mapped_bytes = 0
    """How much of its node's object store an actor faults in before it serves."""

    def __init__(self, launcher: Launcher) -> None:
        self.by_role: dict[Role, list[Replica]] = {role: [] for role in ROLES}
        self.events = Events()
        self.draining = self.closing = False
        self.desired = Desired()
        self.suspects = Suspects()
        self.on_replaced: Callable[[], object] = lambda: None
        self._launcher = launcher
        self._roster = Roster()
        self._router_knows: object = None
        self._keepers: dict[Replica, asyncio.Task[None]] = {}

    def __iter__(self) -> Iterator[Replica]:
        return (replica for group in self.by_role.values() for replica in group)

    def serving(self, role: Role) -> list[Replica]:
        return [replica for replica in self.by_role[role] if replica.state == "ready"]

    @property
    def is_asleep(self) -> bool:
        return any(replica.is_asleep for replica in self.by_role[ENCODER])

    @property
    def unhealthy_reason(self) -> str | None:
        if self.draining:
            return "shutting down"
        for role in ROLES:
            if role.is_vital and self.by_role[role] and not self.serving(role):
                return f"no {role.name} is running; see /v1/pool"
        return None

    @property
    def roster(self) -> Roster:
        """What front ends need in order to send requests. Its version grows with each change."""
        routers = [replica.actor for replica in self.by_role[ROUTER] if replica.is_running]
        running = [replica for replica in self.by_role[ENGINE] if replica.is_running]
        current = [replica for replica in running if not replica.behind]
        now = Roster(
            version=self._roster.version,
            router=routers[0] if routers else None,
            engines={replica.index: replica.actor for replica in current},
            silent=frozenset(replica.index for replica in current if replica.state != "ready"),
            draining=self.draining,
            closing=self.closing,
            paused=frozenset(i for i, pause in self.desired.pauses.items() if pause.is_stopped),
            is_asleep=self.is_asleep,
            adapters=tuple(self.desired.adapters.values()),
            stranded={
                r.index: r.behind.cause for r in running if r.behind and r.behind.is_stranded
            },
            suspects=self.suspects.engines(time.monotonic()),
        )
        if now != self._roster:
            self._roster = replace(now, version=now.version + 1)
        return self._roster

    def tell_router(self, router: Replica) -> ray.ObjectRef:
        """Send the router its preprocessors, encoders and engines, and the tower's version."""
        encoders = self.serving(ENCODER)
        hosts = {each.actor: host.index for each in encoders if (host := self._host(each))}
        tower = self.desired.weights.tower
        args = *self._workers(), tower, self.is_asleep, hosts, self._current_engines()
        return submit(router.actor, RouterActor.set_workers, *args)

    def _current_engines(self) -> dict[int, ActorHandle]:
        """The engines that have the pool's weights. No other engine's embeddings may be cached."""
        return {each.index: each.actor for each in self.serving(ENGINE) if not each.behind}

    def _workers(self) -> tuple[list[ActorHandle], list[ActorHandle]]:
        """The preprocessors and the encoders that the router may use."""
        encoders = (each for each in self.serving(ENCODER) if not (each.behind or each.is_asleep))
        return [each.actor for each in self.serving(PREPROCESSOR)], [e.actor for e in encoders]

    # For the reconciler, as its `LiveActors`

    def live_engines(self) -> list[Incarnation]:
        return self._incarnations(ENGINE)

    def live_encoders(self) -> list[tuple[Incarnation, EncoderState]]:
        def first_state(encoder: Replica) -> EncoderState:
            tower = TowerWeights("", encoder.info.tower_checksum)
            return EncoderState(encoder.index, tower, self._sleeps_with(encoder))

        return [(each, first_state(each.replica)) for each in self._incarnations(ENCODER)]

    async def update_router(self) -> None:
        routers = self.serving(ROUTER)
        actors = [each.instance for each in routers], self._workers(), self._current_engines()
        news = actors, self.desired.weights.tower
        if news == self._router_knows:
            return
        self._router_knows = news
        for router in routers:
            with contextlib.suppress(RaypoolError, TimeoutError):
                async with asyncio.timeout(_ROUTER_TIMEOUT_S):
                    await call(self.tell_router(router), router.name)

    def note_failure(self, what: str, detail: str) -> None:
        self.events.note(time.time(), what, detail)

    def _incarnations(self, role: Role) -> list[Incarnation]:
        return [
            Incarnation(r, r.instance) for r in self.by_role[role] if r.is_running and r.instance
        ]

    # Starting, keeping and ending actors

    async def create(self, whole: PoolPlacement) -> None:
        for role, launched in (await self._launcher.create(whole)).items():
            self.by_role[role] = [Replica(role, i, *each) for i, each in enumerate(launched)]

    async def start(self, replica: Replica) -> None:
        """Have a launched actor load what it needs. Its report is then in `replica.info`."""
        args = await self._start_args(replica)
        if replica.placement.has_gpu:
            await replica.call_to_start(ModelActor.check_gpu)
        await self._check_model(replica)
        try:
            info = await replica.call_to_start(Actor.start, *args)
        except StartupError as error:
            if await self._shares_an_exclusive_gpu(replica):
                raise StartupError(f"{_EXCLUSIVE_GPU}\n{error}") from None
            raise
        await self._check_model(replica)  # the files may have changed during the load
        await self.map_store(replica)
        replica.info = info
        replica.behind = CATCHING_UP if replica.role.is_trained else None
        replica.begin_serving()

    async def map_store(self, replica: Replica) -> None:
        if self.mapped_bytes and replica.role.reads_model:
            await replica.call_to_start(Actor.map_store, self.mapped_bytes)

    async def _start_args(self, replica: Replica) -> tuple[Any, ...]:
        """The arguments of the `start` method, which differ from role to role."""
        role, resolved = replica.role, self.resolved
        if role is ROUTER:
            sizes = self.budgets, self.batch_limits
            return (resolved.config, *sizes, *self._workers(), self.engines_encode)
        if role is ENGINE:
            return (resolved, await self._neighbours(replica))
        if role is ENCODER:
            return (resolved, replica.placement.beside is not None, self.batch_limits)
        if role is LISTENER:
            supervisor = ray.get_runtime_context().current_actor
            return (supervisor, self._launcher.listening, len(self.by_role[role]) == 1)
        return (resolved,)

    async def _check_model(self, replica: Replica) -> None:
        if self.resolved.files and replica.role.reads_model:
            # A trainer may write over the files. Checksums then tell what each actor has loaded.
            with_weights = not (self.desired.weights.updates and self.resolved.uses_model_processor)
            await replica.call_to_start(ModelActor.check_model, self.resolved, with_weights)

    async def check(self, role: Role | None = None) -> None:
        """Check the ready actors. Silent ones are left to their keepers, to delay no caller."""
        replicas = self.by_role[role] if role else self
        stuck_after_s = self.resolved.config.recovery.stuck_after_s
        await asyncio.gather(*(s.check(stuck_after_s) for s in replicas if s.state == "ready"))

    def keep_all(self) -> None:
        for replica in self:
            if replica not in self._keepers and replica.state != "draining":
                self._keepers[replica] = asyncio.create_task(self._keep(replica))

    def add_encoder(self) -> None:
        encoders = self.by_role[ENCODER]
        index = next(i for i in count() if i not in {replica.index for replica in encoders})
        encoders.append(Replica(ENCODER, index, encoders[0].placement, state="waiting"))
        self.keep_all()

    def add_gateways(self, actor_class: type[Actor]) -> None:
        """Start listeners without a port, beside the router."""
        config, where = self.resolved.config, self.by_role[ROUTER][0].placement
        self._launcher.listening = Listening(actor_class, frontend_env(config))
        number = gateway_count(config, where.node, len(self.by_role[ENGINE]))
        self.by_role[LISTENER] = [Replica(LISTENER, i, where) for i in range(number)]
        self.keep_all()

    async def remove_encoder(self, replica: Replica) -> None:
        """Remove an encoder once its batches end. The router owns its embeddings, so they stay."""
        self._keepers.pop(replica).cancel()
        replica.state = "draining"
        (router,) = self.by_role[ROUTER]
        if replica.instance is not None:
            with contextlib.suppress(RaypoolError, TimeoutError):
                async with asyncio.timeout(self.resolved.config.recovery.stuck_after_s):
                    while await router.call(RouterActor.is_using, replica.actor):
                        await asyncio.sleep(TICK_S)
            await self._launcher.dismiss(replica.actor)
        self.by_role[ENCODER].remove(replica)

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
                self.events.count("restarts", replica.role.name)
                self.note_failure(f"{replica.name} replaced", replica.last_failure or "")
            if not replica.is_running:
                await self._fill(replica)
            await asyncio.sleep(TICK_S)

    async def _fill(self, replica: Replica) -> None:
        """Start a new actor for the replica. Retry for ever, since nodes and model hubs recover."""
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
                    replica.role, replica.name, replica.placement, host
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
        role, like = replica.role, replica.placement
        section = role.section(self.resolved.config)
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
                        return place_one(role.name, section, nodes, like, peers)
                    except ShortfallError:
                        request.renew([demand_for_one(section or RoleConfig(), like, nodes)])
                replica.state = "waiting"
                await asyncio.sleep(TICK_S)

    def _gpu_is_lent(self, replica: Replica) -> bool:
        """Whether starting the replica would take GPU memory that a trainer is using."""
        if not replica.placement.has_gpu:
            return False
        if replica.role is ENGINE:
            return bool(self.desired.pauses[replica.index].asleep)
        return self.desired.are_asleep(self._sleeps_with(replica))

    def _sleeps_with(self, encoder: Replica) -> tuple[int, ...]:
        """The engines with which an encoder sleeps.

        That is the engine whose GPU it shares, or else all engines. An encoder that has a whole
        GPU to itself never sleeps.
        """
        if encoder.placement.gpus >= 1:
            return ()
        engines = [host] if (host := self._host(encoder)) else self.by_role[ENGINE]
        return tuple(engine.index for engine in engines)

    # Encoders that share an engine's GPU

    def _host(self, replica: Replica) -> Replica | None:
        """The engine whose GPU this replica shares, if any."""
        return (
            self.by_role[ENGINE][replica.placement.beside[0]] if replica.placement.beside else None
        )

    def _guests(self, engine: Replica) -> list[Replica]:
        """The encoders that share this engine's GPUs."""
        return [replica for replica in self.by_role[ENCODER] if self._host(replica) is engine]

    def _move_guests(self, engine: Replica) -> None:
        """If Ray gave a new engine other GPUs, kill its encoders so that they restart there."""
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
        engines, node = self.by_role[ENGINE], engine.placement.node
        return Neighbours(
            index=engine.index,
            random_stream=engine.index + engine.restarts * len(engines),
            engines_on_node=sum(other.placement.node.id == node.id for other in engines),
            store_bytes=int(node.resources["object_store_memory"]),
            gpu=GpuShares.tightest([await self._gpu_shares(g) for g in self._guests(engine)]),
        )

    async def _gpu_shares(self, guest: Replica) -> tuple[int, GpuShares]:
        """An encoder's GPU index and memory use.

        This waits until the encoder is ready, as vLLM's profiling fails while an encoder is loading
        on the same GPU.
        """
        assert guest.placement.beside is not None
        while True:
            if guest.state == "ready":
                with contextlib.suppress(RaypoolError):
                    shares = await guest.call(Encoder.gpu_shares)
                    return guest.placement.beside[1], shares
            await asyncio.sleep(TICK_S)

    async def _shares_an_exclusive_gpu(self, replica: Replica) -> bool:
        """Whether the replica shares a GPU that is in EXCLUSIVE_PROCESS mode.

        This is checked only after a failure, since MPS lets processes share such a GPU.
        """
        if self._guests(replica) or replica.placement.beside or 0 < replica.placement.gpus < 1:
            with contextlib.suppress(RaypoolError):
                return await replica.call(ModelActor.has_exclusive_gpu)
        return False
