"""Owns the pool's actors, keeps them running and reports on them. It is on no request's path."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

from raypool.config import BUILTIN_BACKENDS, Config
from raypool.errors import (
    TOWER_IS_TRAINED,
    ConfigError,
    RaypoolError,
    UnavailableError,
    UnsupportedError,
)
from raypool.protocol.encoder import Audit, BatchLimits, EncoderInfo
from raypool.protocol.pool import PoolInfo, PoolSnapshot, ResolvedModel, Roster
from raypool.protocol.status import Events
from raypool.protocol.stored import Measurement, Preloaded
from raypool.protocol.training import Adapter
from raypool.router.policy.blame import Suspicion
from raypool.router.policy.budgets import Budgets
from raypool.runtime.calls import call, gather_or_cancel
from raypool.runtime.environment import Forks
from raypool.storage.provenance import (
    StoredFile,
    check_measurement,
    find_preloaded,
    needs_measurement,
)
from raypool.supervisor.launcher import ROLES, Launcher, Listening
from raypool.supervisor.metrics import Metrics
from raypool.supervisor.nodes import place_when_possible
from raypool.supervisor.policy.placement import with_listeners
from raypool.supervisor.replica import Replica
from raypool.supervisor.replicas import TICK_S, Replicas, step
from raypool.supervisor.scaler import Scaler
from raypool.training.api import Training
from raypool.training.reconciler import Reconciler
from raypool.vllm_compat.options import NO_EFFECT

logger = logging.getLogger(__name__)
T = TypeVar("T")
_CALL_TIMEOUT_S, _CLOSING_S = 10, 5
_REPORT_TIMEOUT_S = 3
"""An actor that takes longer is reported as it was last seen."""
_FRONTEND_GONE_AFTER_S = 10


class Supervisor:
    def __init__(self) -> None:
        self._replicas, self._metrics = Replicas(), Metrics((*ROLES, "listener"))
        self._info: PoolInfo | None = None
        self._ticking: asyncio.Task[None] | None = None
        self._closing = contextlib.ExitStack()
        self._covered = Counter[int]()
        """The hits that the router never heard of. By its restarts, at which it counts anew."""
        self._progress: asyncio.Queue[str | None] = asyncio.Queue()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._frontends: dict[str, tuple[float, int]] = {}
        """When each last reported, and its requests in flight. One that has drained is left out."""

    async def start(
        self, config: Config, listening: Listening | None, forks: Forks | None
    ) -> AsyncIterator[str]:
        """Yields progress, and ends when the pool serves."""
        starting = asyncio.create_task(self._start(config, listening, forks))
        starting.add_done_callback(lambda _: self._progress.put_nowait(None))
        while line := await self._progress.get():
            yield line
        self._info = await starting
        if listening:
            await self._check_listening(listening)  # again, as loading took a while
            await gather_or_cancel(map(self._replicas.start, self._replicas.by_role["listener"]))
        self._replicas.on_replaced = self._reconcile
        self._replicas.keep_all()
        self._scaler = Scaler(self._replicas)
        self._ticking = asyncio.create_task(self._keep_ticking())

    async def _start(
        self, config: Config, listening: Listening | None, forks: Forks | None
    ) -> PoolInfo:
        replicas, say = self._replicas, self._progress.put_nowait
        whole = await place_when_possible(config, say)
        whole = with_listeners(config, whole) if listening else whole
        say(f"Placement:\n{whole}")
        launcher = Launcher(listening, forks, config.encoder.backend not in BUILTIN_BACKENDS)
        await replicas.create(launcher, whole, config)
        (router,), preprocessors, encoders, engines, listeners = replicas.by_role.values()
        if listening:
            await self._check_listening(listening)

        say(f"Reading {config.model}")
        first, *others = *encoders, *preprocessors, *engines
        # An engine's core starts last and takes longest, so what it waits for has the cores first.
        for replica in () if engines else preprocessors:
            replica.actor.import_early.remote(config)
        resolved: ResolvedModel = await step(first, first.actor.resolve.remote(config))
        replicas.resolved, config, reader = resolved, resolved.config, preprocessors[0]
        for name in sorted(config.engine.args.keys() & NO_EFFECT.keys()):
            say(f"{name} has no effect: {NO_EFFECT[name]}")
        stored: dict[Any, StoredFile] = {}
        if config.cache.preload:  # before any weights load, so that wrong settings fail early
            stored = await step(reader, reader.actor.find_stored.remote(resolved))

        async def start(replica: Replica) -> tuple[Replica, Any]:
            info = await replicas.start(replica)
            say(f"{replica.name} is ready")
            return replica, info

        for replica in listeners:
            replica.actor.import_early.remote(config)
        if encoders:
            say(f"Loading weights in {config.engine.args['dtype']} (the first run downloads them)")
        infos = dict(await gather_or_cancel(map(start, (first, *others))))
        encoder = min((infos[replica] for replica in encoders or preprocessors), key=_capacity)
        engine = min((infos[s] for s in engines), key=lambda e: e.max_model_len, default=None)
        replicas.batch_limits = BatchLimits.choose(config.router, encoder)
        # Rows lie in the stores of the nodes where they were made.
        makers = {each.node for each in whole.encoders or whole.preprocessors}
        store = sum(node.resources["object_store_memory"] for node in makers)
        # Ray may have sized its store to nearly all of /dev/shm, where the regions are too.
        regions = sum(infos[e].region_bytes for e in engines if e.placement.node in makers)
        store = max(store - regions, store / 10)
        replicas.budgets = Budgets.choose(config, store, encoder.width * resolved.value_bytes)
        for line in replicas.budgets.describe(store, engine):
            say(line)
        await replicas.start(router)
        preloaded = await self._preload(stored, encoder.width) if stored else Preloaded()
        self._reconciler = Reconciler(replicas)
        self._closing.callback(self._reconciler.adapters.close)
        self._training = Training(replicas, self._reconciler)
        await self._reconciler.start()
        for fields in config.engine.args.get("lora_modules") or () if engines else ():
            try:
                await self._training.load_adapter(Adapter(**fields), False, False)
            except RaypoolError as error:
                raise ConfigError(f"engine.args.lora_modules: {error}") from None
        return PoolInfo(resolved, encoder, engine, preloaded)

    async def _preload(self, stored: dict[Any, StoredFile], width: int) -> Preloaded:
        """Fill the cache from these files, once an encoder has vouched for those that need it."""
        resolved, say = self._replicas.resolved, self._progress.put_nowait
        (router,), encoders = self._replicas.by_role["router"], self._replicas.by_role["encoder"]
        unproven = {at for at, file in stored.items() if needs_measurement(file, resolved)}
        if unproven and encoders:
            measurement = await step(encoders[0], encoders[0].actor.measure.remote(resolved))
            try:
                check_measurement(stored.values(), resolved, measurement)
            except ConfigError as error:
                raise ConfigError(f"cache.preload: {error}") from None
        elif unproven:  # such a pool serves no embeddings, so it only loses their layouts
            say(f"Not preloading {len(unproven)} files, as only an encoder could check them")
            stored = {at: file for at, file in stored.items() if at not in unproven}
        keys = await step(router, router.actor.warm.remote([*stored], width))
        say(f"Preloaded {len(keys)} images")
        return find_preloaded(stored.values(), keys, resolved)

    async def _check_listening(self, listening: Listening) -> None:
        first = self._replicas.by_role["listener"][0]
        await call(first.actor.check.remote(listening), first.name)

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            try:
                await self._tick()
            except Exception:
                logger.exception("The supervisor's routine failed")

    async def _tick(self) -> None:
        """Tell the router its workers, and scale by its load."""
        if not self._reconciler.lock.locked():
            self._reconcile()
        await self._collect()
        for router in self._replicas.serving("router"):
            self._replicas.tell_router(router)
            report = await _ask(router, router.actor.report.remote())
            if report and not self._replicas.is_asleep:
                self._scaler.scale(report)

    def _reconcile(self) -> None:
        self._in_background(self._reconciler.run())

    def _in_background(self, work: Coroutine[None, None, T]) -> "asyncio.Task[T]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _collect(self) -> None:
        """The router hands each event over once, so a late answer is still recorded."""

        async def record(router: Replica) -> None:
            with contextlib.suppress(RaypoolError):
                self._metrics.record(await call(router.actor.events.remote(), router.name))

        self._metrics.record(self._replicas.events.take())
        for router in self._replicas.serving("router"):
            await self._briefly(record(router))

    async def _briefly(self, asking: Coroutine[None, None, None]) -> None:
        """If it takes long, it goes on without the caller."""
        await asyncio.wait([self._in_background(asking)], timeout=_REPORT_TIMEOUT_S)

    async def train(self, method: str, *args: Any) -> Any:
        """A method of `Training`. It runs to its end even if its caller leaves."""
        await self.handles()
        return await asyncio.shield(self._in_background(getattr(self._training, method)(*args)))

    async def handles(self) -> PoolSnapshot:
        if self._info is None:
            raise UnavailableError("the pool has not finished starting")
        return PoolSnapshot(
            self._info, len(self._replicas.by_role["engine"]), self._replicas.roster
        )

    async def sync(
        self, frontend: str, version: int, in_flight: int, events: Events, check: bool
    ) -> Roster | None:
        """A front end's report. Returns the roster if it has changed."""
        self._metrics.record(events)
        self._covered[self._replicas.by_role["router"][0].restarts] += events.counts["cache_hits",]
        if check:
            await self._replicas.check()
        roster = self._replicas.roster
        self._frontends = self._living_frontends() | {frontend: (time.monotonic(), in_flight)}
        if roster.draining and version == roster.version and not in_flight:
            del self._frontends[frontend]
        return roster if roster.version != version else None

    async def suspect(self, suspicion: Suspicion) -> None:
        self._replicas.suspects.add(suspicion, time.monotonic())

    async def drain(self) -> None:
        """The HTTP front ends take nothing new. When time is up, they fail what is left."""
        self._replicas.draining = True
        await self._until_idle(self._replicas.resolved.config.server.drain_timeout_s)
        self._replicas.closing = True
        await self._until_idle(_CLOSING_S)

    async def _until_idle(self, limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while time.monotonic() < deadline and self._living_frontends():
            await asyncio.sleep(0.1)

    async def unhealthy_reason(self) -> str | None:
        """Why the pool is not healthy, from what is known. No actor is asked."""
        if (replicas := self._replicas).draining:
            return "shutting down"
        if all(replicas.serving(role) for role in ROLES if replicas.by_role[role]):
            return None
        return "a role has no actor; see /v1/pool"

    async def load(self) -> int:
        """The HTTP requests in flight, as the front ends last reported them."""
        return sum(in_flight for _, in_flight in self._living_frontends().values())

    def _living_frontends(self) -> dict[str, tuple[float, int]]:
        since = time.monotonic() - _FRONTEND_GONE_AFTER_S
        return {name: report for name, report in self._frontends.items() if report[0] > since}

    async def audit(self, file: bytes) -> Audit:
        encoder = self._replicas.by_role["encoder"][0]
        return await call(
            encoder.actor.audit.remote(self._replicas.batch_limits, file), encoder.name
        )

    async def measure(self) -> Measurement:
        """What a job of embeddings records of the pool's encoders."""
        if self._replicas.desired.weights.tower:
            raise UnsupportedError(TOWER_IS_TRAINED)
        if not (encoders := self._replicas.serving("encoder")):
            raise UnavailableError("no encoder is serving; see /v1/pool")
        measuring = encoders[0].actor.measure.remote(self._replicas.resolved)
        return await call(measuring, encoders[0].name)

    async def trained_weights(self) -> str | None:
        """The checksum of the engines' weights, if a trainer has changed them."""
        return self._replicas.desired.weights.trained

    async def stats(self) -> dict[str, Any]:
        await self.handles()
        replicas = self._replicas
        with contextlib.suppress(TimeoutError):  # only its keeper judges an actor's silence
            await asyncio.wait_for(replicas.check(), _REPORT_TIMEOUT_S)
        (router,), *others = (
            [replica.describe() for replica in role] for role in replicas.by_role.values()
        )
        preprocessors, encoders, engines, listeners = others
        weights = replicas.desired.weights
        for status, replica in zip(encoders, replicas.by_role["encoder"], strict=True):
            status["asleep"] = replica.is_asleep
        for status in engines:
            rest = replicas.desired.rests[status["index"]]
            status |= {"paused": rest.is_resting, "asleep": bool(rest.asleep)}
        if cache := router.pop("cache", None):
            cache = cache | {"hits": cache["hits"] + self._covered[router["restarts"]]}
        return {
            "name": replicas.resolved.config.name,
            "model": replicas.resolved.config.model,
            "healthy": await self.unhealthy_reason() is None,
            "draining": replicas.draining,
            "images_decoded": sum(status.get("images_decoded", 0) for status in preprocessors),
            "images_encoded": router.pop("images_encoded", None),
            "cache": cache,
            "weights": {
                "state": weights.state,
                "detail": weights.detail,
                "version": weights.version,
                "updates": weights.updates,
                "tower": weights.tower or None,
            },
            "adapters": [*replicas.desired.adapters],
            "latency": self._metrics.latency(),
            "router": router,
            "preprocessors": preprocessors,
            "encoders": encoders,
            "engines": engines,
            "listeners": listeners,
            "recent": self._metrics.recent(),
        }

    async def metrics(self) -> bytes:
        engines = self._replicas.serving("engine")
        stats, _, *theirs = await asyncio.gather(
            self.stats(),
            self._collect(),
            *(_ask(each, each.actor.metrics.remote(), _REPORT_TIMEOUT_S) for each in engines),
        )
        by_index = {
            replica.index: each or [] for replica, each in zip(engines, theirs, strict=True)
        }
        return self._metrics.exposition(stats, by_index)

    async def stop(self) -> None:
        if self._ticking is not None:
            self._ticking.cancel()
        with self._closing:
            await self._replicas.stop()


def _capacity(encoder: EncoderInfo) -> tuple[bool, int]:
    """Orders encoders so that one whose capture failed does not take the buckets from the rest."""
    return not encoder.buckets, encoder.max_batch_cost or 0


async def _ask(replica: Replica, ref: Any, timeout_s: float = _CALL_TIMEOUT_S) -> Any:
    """`None` if the actor does not answer, which its keeper deals with."""
    with contextlib.suppress(RaypoolError, TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await call(ref, replica.name)
