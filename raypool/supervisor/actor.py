"""The supervisor's actor, which owns and watches the other actors. It is on no request's path."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from ray.actor import ActorHandle

from raypool.config import Config
from raypool.encoders.actor import Encoder
from raypool.engine.actor import Engine
from raypool.errors import (
    TOWER_IS_TRAINED,
    ConfigError,
    RaypoolError,
    UnavailableError,
    UnsupportedError,
    gave_up_waiting,
)
from raypool.protocol.encoder import Audit
from raypool.protocol.pool import PoolInfo, PoolSnapshot, Roster
from raypool.protocol.status import (
    Events,
    PoolStatus,
)
from raypool.protocol.stored import Measurement
from raypool.protocol.training import Adapter
from raypool.router.actor import RouterActor
from raypool.router.policy.blame import Suspicion
from raypool.runtime.actor import Actor
from raypool.runtime.calls import submit
from raypool.runtime.environment import Forks
from raypool.supervisor.launcher import Launcher, Listening
from raypool.supervisor.metrics import Metrics
from raypool.supervisor.pool_status import pool_status
from raypool.supervisor.replica import Replica
from raypool.supervisor.replicas import TICK_S, Replicas
from raypool.supervisor.roles import ENCODER, ENGINE, LISTENER, ROLES, ROUTER
from raypool.supervisor.scaler import Scaler
from raypool.supervisor.startup import Say, start_actors, start_listeners
from raypool.supervisor.throughput import Throughput
from raypool.training.api import Training
from raypool.training.reconciler import Reconciler
from raypool.vllm_compat.names import Flag

logger = logging.getLogger(__name__)
T = TypeVar("T")
_CALL_TIMEOUT_S, _CLOSING_S = 10, 5
_LOG_EVERY_S = 10
_GATEWAY_POLL_S = 0.1
_REPORT_TIMEOUT_S = 3
"""An actor that takes longer is reported as it was last seen."""
_FRONTEND_GONE_AFTER_S = 10


class Supervisor:
    """The one actor that starts, watches and replaces all the others of a pool."""

    def __init__(self) -> None:
        self._metrics = Metrics(role.name for role in ROLES)
        self._info: PoolInfo | None = None
        self._is_up = False
        """Whether the pool has finished starting, and has not been stopped."""
        self._ending = contextlib.AsyncExitStack()
        self._unrouted = defaultdict[int, Counter[str]](Counter)
        """The reuse that only front ends have counted, keyed by the router's number of restarts,
        because a new router counts from zero."""
        self._throughput = Throughput()
        self._logged_s: float | None = None
        """When the engines last logged their throughput. `None` in a pool without HTTP."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._frontends: dict[str, tuple[float, int]] = {}
        """For each front end that has not drained: its last report's time, and its open
        requests."""

    async def start(
        self, config: Config, listening: Listening | None, forks: Forks | None
    ) -> AsyncIterator[str]:
        """Start the pool. Yields lines of progress, and ends when the pool serves."""
        self._replicas = replicas = Replicas(Launcher(config, listening, forks))
        self._reconciler = Reconciler(replicas.desired, replicas)
        self._ending.callback(self._reconciler.adapters.close)
        self._ending.push_async_callback(replicas.stop)

        progress: asyncio.Queue[str | None] = asyncio.Queue()
        starting = asyncio.create_task(self._start(config, listening, progress.put_nowait))
        starting.add_done_callback(lambda _: progress.put_nowait(None))
        while line := await progress.get():
            yield line
        self._info = await starting
        if listening:
            await start_listeners(replicas, listening)
        replicas.on_replaced = self._reconcile
        replicas.keep_all()
        self._scaler = Scaler(replicas)
        self._ending.callback(self._in_background(self._keep_ticking()).cancel)
        self._is_up = True

    async def _start(self, config: Config, listening: Listening | None, say: Say) -> PoolInfo:
        info = await start_actors(self._replicas, config, listening, say)
        config, engines = info.resolved.config, self._replicas.by_role[ENGINE]
        self._training = Training(self._reconciler, config, len(engines))
        await self._reconciler.start(config)
        for fields in config.engine.args.get(Flag.LORA_MODULES) or () if engines else ():
            try:
                await self._training.load_adapter(Adapter(**fields), False, False)
            except RaypoolError as error:
                raise ConfigError(f"engine.args.lora_modules: {error}") from None
        return info

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            try:
                await self._tick()
            except Exception:
                logger.exception("The supervisor's routine failed")

    async def _tick(self) -> None:
        """Reconcile, collect metrics, tell the router its workers, and scale by its load."""
        if not self._reconciler.lock.locked():
            self._reconcile()
        self._note_throughput(time.monotonic())
        await self._collect()
        for router in self._replicas.serving(ROUTER):
            self._replicas.tell_router(router)
            report = await _ask(router, RouterActor.report)
            if report and not self._replicas.is_asleep:
                self._scaler.scale(report)
            self._pace_compilers(bool(report and (report.served_cost or report.load.images)))

    def _pace_compilers(self, is_encoding: bool) -> None:
        """Let towers compile only while the pool has nothing else to do."""
        is_loaded = is_encoding or self._throughput.is_busy
        for encoder in self._replicas.serving(ENCODER):
            if encoder.status.get("graphs") == "compiling":
                submit(encoder.actor, Encoder.note_load, is_loaded)

    def _note_throughput(self, now_s: float) -> None:
        engines: list[Any] = [each.describe() for each in self._replicas.by_role[ENGINE]]
        self._throughput.sample(engines, now_s)
        if self._logged_s is not None and now_s - self._logged_s >= _LOG_EVERY_S:
            self._logged_s = now_s
            for engine in self._replicas.serving(ENGINE):
                self._in_background(_ask(engine, Engine.log_stats))

    async def log_throughput(self) -> None:
        """From now on, have each engine log its throughput, as under `vllm serve`."""
        self._logged_s = self._logged_s or time.monotonic()

    def _reconcile(self) -> None:
        self._in_background(self._reconciler.run())

    def _in_background(self, work: Coroutine[None, None, T]) -> "asyncio.Task[T]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _collect(self) -> None:
        """Record new events. The router sends each only once, so a late answer is recorded too."""

        async def record(router: Replica) -> None:
            with contextlib.suppress(RaypoolError):
                self._metrics.record(await router.call(RouterActor.events))

        self._metrics.record(self._replicas.events.take())
        for router in self._replicas.serving(ROUTER):
            # If the router takes longer than this, the call goes on in the background.
            await asyncio.wait([self._in_background(record(router))], timeout=_REPORT_TIMEOUT_S)

    async def train(self, method: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
        """Run a method of `Training`. It runs to its end even if its caller leaves."""
        await self.snapshot()

        async def run() -> T:
            return await method(self._training, *args)

        return await asyncio.shield(self._in_background(run()))

    async def snapshot(self) -> PoolSnapshot:
        if self._info is None:
            raise UnavailableError("the pool has not finished starting")
        return PoolSnapshot(self._info, len(self._replicas.by_role[ENGINE]), self._replicas.roster)

    async def is_serving(self) -> bool:
        return self._is_up and not self._replicas.draining

    async def gateways(self, actor_class: type[Actor]) -> list[ActorHandle]:
        """Wait for the actors that serve clients. Without listeners, start some of this class."""
        replicas, began_s = self._replicas, time.monotonic()
        limit_s = replicas.resolved.config.recovery.wait_timeout_s
        while await self.is_serving():
            if not replicas.by_role[LISTENER]:
                replicas.add_gateways(actor_class)
            await replicas.check(LISTENER)
            if serving := replicas.serving(LISTENER):
                return [each.actor for each in serving]
            if time.monotonic() - began_s > limit_s:
                cause = replicas.by_role[LISTENER][0].last_failure or "it is still starting"
                raise gave_up_waiting(f"a gateway ({cause})", limit_s)
            await asyncio.sleep(_GATEWAY_POLL_S)
        raise UnavailableError("the pool is shutting down")

    async def sync(
        self, frontend: str, version: int, in_flight: int, events: Events, check: bool
    ) -> Roster | None:
        """Take a front end's periodic report, and return the roster if it has changed."""
        self._metrics.record(events)
        self._unrouted[self._replicas.by_role[ROUTER][0].restarts].update(
            {name: events.counts[name,] for name in ("cache_hits", "cache_covered", "rows_saved")}
        )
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
        """Stop taking HTTP requests and wait for the open ones. Any left at the timeout fail."""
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
        return self._replicas.unhealthy_reason

    async def load(self) -> int:
        """The HTTP requests in flight, as the front ends last reported them."""
        return sum(in_flight for _, in_flight in self._living_frontends().values())

    def _living_frontends(self) -> dict[str, tuple[float, int]]:
        since = time.monotonic() - _FRONTEND_GONE_AFTER_S
        return {name: report for name, report in self._frontends.items() if report[0] > since}

    async def audit(self, file: bytes) -> Audit:
        encoder, limits = self._replicas.by_role[ENCODER][0], self._replicas.batch_limits
        assert limits is not None
        return await encoder.call(Encoder.audit, limits, file)

    async def measure(self) -> Measurement:
        """Measure an encoder, for the record that a batch job stores with its embeddings."""
        if self._replicas.desired.weights.tower:
            raise UnsupportedError(TOWER_IS_TRAINED)
        if not (encoders := self._replicas.serving(ENCODER)):
            raise UnavailableError("no encoder is serving; see /v1/pool")
        return await encoders[0].call(Encoder.measure, self._replicas.resolved)

    async def weights_now(self) -> tuple[str | None, dict[str, str]]:
        """The engines' checksum if a trainer has changed their weights, and each adapter's."""
        desired = self._replicas.desired
        return desired.weights.trained, {name: a.digest for name, a in desired.adapters.items()}

    async def stats(self) -> PoolStatus:
        await self.snapshot()
        replicas = self._replicas
        with contextlib.suppress(TimeoutError):  # only an actor's keeper task judges its silence
            await asyncio.wait_for(replicas.check(), _REPORT_TIMEOUT_S)
        unrouted = self._unrouted[replicas.by_role[ROUTER][0].restarts]
        return pool_status(replicas, self._metrics, unrouted, self._throughput.status())

    async def metrics(self) -> bytes:
        async def families(
            replicas: list[Replica], method: Callable[[Any], Awaitable[list[Any]]]
        ) -> dict[Replica, list[Any]]:
            answers = await asyncio.gather(*(_ask(r, method, _REPORT_TIMEOUT_S) for r in replicas))
            return {replica: each or [] for replica, each in zip(replicas, answers, strict=True)}

        stats, _, engines, actors = await asyncio.gather(
            self.stats(),
            self._collect(),
            families(self._replicas.serving(ENGINE), Engine.vllm_metrics),
            families([r for r in self._replicas if r.state == "ready"], Actor.process_metrics),
        )
        by_index = {str(replica.index): each for replica, each in engines.items()}
        by_name = {replica.name: each for replica, each in actors.items()}
        return self._metrics.exposition(stats, by_index, by_name)

    async def stop(self) -> None:
        self._is_up = False
        await self._ending.aclose()


async def _ask(
    replica: Replica, method: Callable[[Any], Awaitable[T]], timeout_s: float = _CALL_TIMEOUT_S
) -> T | None:
    """Call an actor, or return `None` if it fails to answer. Its keeper task deals with that."""
    with contextlib.suppress(RaypoolError, TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await replica.call(method)
    return None
