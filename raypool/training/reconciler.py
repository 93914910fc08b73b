"""Carries out the plan, after a trainer's call, after an actor's start, and once a second."""

import asyncio
import logging
import time
from collections.abc import Sequence

from raypool.config import Config
from raypool.engine.actor import Engine
from raypool.errors import RaypoolError
from raypool.protocol.training import Checksums, WorkerCall
from raypool.training.actors import LiveActors, TrackedEncoder, TrackedEngine, outcomes
from raypool.training.lora import Adapters
from raypool.training.plan import (
    Action,
    Announce,
    Follow,
    LoadAdapter,
    LoadTower,
    Measure,
    Replay,
    ServeAdapters,
    SetAsleep,
    Settle,
    SetUpTransfer,
    plan,
)
from raypool.training.state import Desired, EngineState, Observed
from raypool.training.weights import PoolWeights, Settled, Unmeasured, begin_call, measure, settle

logger = logging.getLogger(__name__)
_MAX_STEPS = 1000
"""The most steps in one run, so that changes that keep coming cannot hold the lock for ever."""
_NOT_UPDATABLE = (
    "this pool's engines have dropped their towers, so it takes no weight update and no "
    "collective_rpc; start it with `engine.updatable: true` or VLLM_SERVER_DEV_MODE=1"
)


class Reconciler:
    """Brings the engines and encoders to the desired state."""

    def __init__(self, desired: Desired, actors: LiveActors) -> None:
        self.desired, self._actors = desired, actors
        self.adapters = Adapters(desired)
        self.lock = asyncio.Lock()
        """Held while actors are brought up to date, and never during a trainer's own call."""
        self.refusal: str | None = _NOT_UPDATABLE
        """Why the pool takes no weight updates, or `None` if it takes them."""
        self._engines: dict[int, TrackedEngine] = {}
        self._encoders: dict[int, TrackedEncoder] = {}

    async def start(self, config: Config) -> None:
        if config.engine.updatable and self.engines():
            self.refusal = await self._measure_first(config)
            if self.refusal:
                logger.warning("%s", self.refusal)
        await self.run()

    async def run(self) -> None:
        """Plan and act until nothing more can be done."""
        async with self.lock:
            now_s = time.monotonic()  # read once, so that no failed load is retried in this run
            for _ in range(_MAX_STEPS):
                if not (actions := self._plan(now_s)):
                    break
                await outcomes(self._carry_out(action, now_s) for action in actions)
            await self._actors.update_router()

    async def hold(self, engines: Sequence[TrackedEngine]) -> None:
        """Stop these engines before a call that may write their weights."""
        for engine in engines:
            engine.state.weights = begin_call(engine.state.weights)
        self._settle()
        await asyncio.gather(*(engine.follow() for engine in engines))

    def engines(self) -> list[TrackedEngine]:
        """The engines that run now."""
        known = {engine.actor: engine for engine in self._engines.values()}
        self._engines = {
            actor.index: known.get(actor)
            or TrackedEngine(actor, EngineState(actor.index), self.desired)
            for actor in self._actors.live_engines()
        }
        engines = [*self._engines.values()]
        for engine in engines if self.refusal else ():  # nothing can change their weights
            engine.state.weights = Settled(self.desired.weights.agreed)
        return engines

    def _plan(self, now_s: float) -> list[Action]:
        known = {encoder.actor: encoder for encoder in self._encoders.values()}
        self._encoders = {
            actor.index: known.get(actor) or TrackedEncoder(actor, first_state)
            for actor, first_state in self._actors.live_encoders()
        }
        engines = [engine.state for engine in self.engines()]
        encoders = [encoder.state for encoder in self._encoders.values()]
        return plan(self.desired, Observed(engines, encoders), now_s)

    async def _carry_out(self, action: Action, now_s: float) -> None:
        # A trainer's call may have begun since the plan was made, such as one that frees weights.
        if action not in self._plan(now_s):
            return
        match action:
            case Follow(index):
                await self._engines[index].follow()
            case Measure(index):
                await self._measure(self._engines[index])
            case Settle():
                self._settle()
            case SetUpTransfer(index, call):
                self._engines[index].state.has_transfer = True
                await self._engines[index].call_workers(call)
            case Replay(index, calls):
                await self._replay(self._engines[index], calls)
            case LoadAdapter(index, adapter):
                await self.adapters.send(self._engines[index], adapter)
            case ServeAdapters(index, served):
                await self.adapters.serve(self._engines[index], served)
            case SetAsleep(index, is_asleep):
                await self._encoders[index].set_asleep(is_asleep)
                await self._actors.update_router()
            case LoadTower(indices, source):
                await self._load_tower([self._encoders[index] for index in indices], source)
            case Announce():
                await self._announce(action)

    async def _measure_first(self, config: Config) -> str | None:
        """Measure the pool's first weights. Returns why the pool cannot take updates, or `None`."""
        names, engines = self.desired.tower_names, self.engines()
        first, *others = await outcomes(engine.call(Engine.checksums, names) for engine in engines)
        if not isinstance(first, Checksums):
            return f"this pool takes no weight update, as it cannot read its weights: {first}"
        if any(other != first for other in others):
            return "this pool takes no weight update, as its engines start with different checksums"
        fixed_tower = None
        if names is None:
            fixed_tower = f"the {config.encoder.backend} backend does not run the engines' tower"
        elif first.tower != self.desired.first_tower:
            fixed_tower = "the engines hold it in another form than the encoders, such as in shards"
        self.desired.weights = PoolWeights(first, first, fixed_tower)
        for engine in engines:
            engine.state.weights = Settled(first)
        return None

    async def _measure(self, engine: TrackedEngine) -> None:
        weights = engine.state.weights
        try:
            checksums = await engine.call(Engine.checksums, self.desired.tower_names)
        except RaypoolError as error:
            engine.actor.fail(f"its weights could not be read: {error}")
            return
        if engine.state.weights is weights:  # otherwise a sleep has dropped them meanwhile
            engine.state.weights = measure(weights, checksums)

    def _settle(self) -> None:
        desired, engines = self.desired, [engine.state for engine in self.engines()]
        failure = desired.failure
        desired.weights, weights, current = settle(desired.agreement(engines))
        for engine in engines:
            engine.weights = weights[engine.index]
            engine.is_current = engine.index in current
        if desired.failure and desired.failure != failure:
            logger.warning("A weight update failed, and %s", desired.failure)
            self._actors.note_failure("weight update failed", desired.failure)

    async def _replay(self, engine: TrackedEngine, calls: Sequence[WorkerCall]) -> None:
        """Repeat the last update on an engine.

        The cause recorded in `state.replay` is shown only if the engine still lacks the weights
        afterwards.
        """
        state, update = engine.state, self.desired.weights.updates
        if not calls:
            state.replay = update, "only the trainer has them"
            return
        state.replay = update, "the files of the last update have changed"
        state.weights = Unmeasured()
        try:
            for call in calls:
                await engine.call_workers(call)
        except RaypoolError as error:
            state.replay = update, f"the last update failed on it: {error}"

    async def _load_tower(self, encoders: Sequence[TrackedEncoder], source: int | None) -> None:
        weights, names = None, self.desired.tower_names
        if source is not None and names:
            weights = self._engines[source].actor.submit(Engine.tower, names)
        await asyncio.gather(*(each.load_tower(self.desired.tower, weights) for each in encoders))
        await self._actors.update_router()

    async def _announce(self, news: Announce) -> None:
        for index, behind in news.engines.items():
            self._engines[index].state.behind = behind
            self._engines[index].actor.set_behind(behind)
        for index, behind in news.encoders.items():
            self._encoders[index].state.behind = behind
            self._encoders[index].actor.set_behind(behind)
        await self._actors.update_router()
