"""A trainer's calls, as the supervisor runs them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raypool.config import Config
from raypool.engine.actor import Engine
from raypool.errors import (
    BadRequestError,
    RaypoolError,
    UnavailableError,
    UnsupportedError,
    error_for,
)
from raypool.protocol.training import WEIGHTS, Adapter, PauseChange, PauseState, Sleep, WorkerCall
from raypool.training.actors import TrackedEngine, outcomes, raise_first
from raypool.training.reconciler import Reconciler
from raypool.training.weights import drop, end_call, fail_call, forget_version, may_write
from raypool.vllm_compat.names import Flag, Method, Transport

_NOT_RUNNING = "none of the addressed engines is running; see /v1/pool"
_NOTHING_TO_PATCH = "the weights that sparse_nccl would patch are lost; call reload_weights first"


class Training:
    """Each call changes the desired state, and returns once the reconciler has acted on it.

    A call is for the engine with the index `engine`, or for all engines if that is `None`.
    """

    def __init__(self, reconciler: Reconciler, config: Config, engine_count: int) -> None:
        self._reconciler, self._desired = reconciler, reconciler.desired
        self._args = config.engine.args
        self._engine_count = engine_count

    async def pauses(self, engine: int | None) -> list[PauseState]:
        return [self._desired.pauses[index] for index in self._indices(engine)]

    async def change_pause(self, change: PauseChange, engine: int | None) -> list[PauseState]:
        """Pause, resume, sleep or wake. This also applies to an engine that is being replaced."""
        pauses, rejections = self._desired.pauses, self._desired.weights.rejections
        engines = self._running(engine)
        for index in {*self._indices(engine)} - {each.index for each in engines}:
            pauses[index] = change.after(pauses[index])
        results = await outcomes(self._change_pause(each, change) for each in engines)
        await self._reconciler.run()
        raise_first(engines, results)
        raise_first(engines, [each.state.wake_error for each in engines])
        self._raise_if_rejected(rejections)  # by an update made during the pause that now ends
        return await self.pauses(engine)

    async def call_workers(self, call: WorkerCall) -> list[Any]:
        """Run one step of a weight update, or any other `collective_rpc`.

        Returns the results of all ranks, engine by engine.
        """
        reconciler, desired = self._reconciler, self._desired
        indices, rejections = self._indices(call.engine), desired.weights.rejections
        is_on_disk = self._uses(Transport.SPARSE_DISK)
        if reconciler.refusal:
            raise UnsupportedError(reconciler.refusal)
        await reconciler.run()  # so that a new engine has been measured, and has caught up
        async with reconciler.lock:
            engines = self._running(call.engine)
            if may_write(call):
                desired.weights = replace(desired.weights, is_addressed=call.engine is not None)
                await reconciler.hold(engines)
            elif call.method == Method.INIT and not is_on_disk and len(engines) < len(indices):
                # The other engines would wait for it in their rendezvous until they looked stuck.
                raise UnavailableError("an engine is being replaced; try again when it runs")
        # An engine that gets no requests takes part, but its failure does not fail the call.
        counted = [engine for engine in engines if engine.state.is_current] or engines
        results = await outcomes(self._call_workers(engine, call) for engine in engines)
        await reconciler.run()
        raise_first(counted, [results[engines.index(engine)] for engine in counted])
        if not (answers := [each for each in results if isinstance(each, list)]):
            raise UnavailableError(_NOT_RUNNING)
        self._raise_if_rejected(rejections)
        if call.method in (Method.INIT, Method.SHUTDOWN):
            desired.transfer = call if is_on_disk and call.method == Method.INIT else None
        return [result for ranks in answers for result in ranks]

    async def server_info(self, config_format: str, engine: int | None) -> bytes:
        """vLLM's server info. Even an engine that is behind answers, as trainers ask this first."""
        if not (engines := self._running(engine)):
            raise UnavailableError(_NOT_RUNNING)
        return await engines[0].call(Engine.server_info, config_format)

    async def version(self) -> str:
        return self._desired.weights.version

    async def set_version(self, version: str) -> None:
        self._desired.weights = replace(self._desired.weights, version=version)
        for engine in self._reconciler.engines():
            engine.state.weights = forget_version(engine.state.weights)
        await self._reconciler.run()

    async def load_adapter(self, adapter: Adapter, in_place: bool, may_repeat: bool) -> None:
        """Load an adapter on every engine.

        `may_repeat` allows a repeated call. It is for a trainer that calls each engine in turn, as
        its first call has already reached them all.
        """
        if not self._args.get(Flag.ENABLE_LORA):
            raise UnsupportedError("this pool takes no adapters; start it with --enable-lora")
        if not adapter.name or not adapter.path:
            raise BadRequestError("Both 'lora_name' and 'lora_path' must be provided.")
        try:
            async with self._reconciler.lock:
                engines = self._running(None)
                await self._reconciler.adapters.load(engines, adapter, in_place, may_repeat)
        finally:
            await self._reconciler.run()

    async def unload_adapter(self, name: str, may_repeat: bool) -> None:
        async with self._reconciler.lock:
            await self._reconciler.adapters.unload(name, may_repeat)
        await self._reconciler.run()

    async def _change_pause(self, engine: TrackedEngine, change: PauseChange) -> None:
        engine.state.wake_error = None
        was_awake = WEIGHTS not in self._desired.pauses[engine.index].asleep
        await engine.change_pause(change)
        is_dropping = isinstance(change, Sleep) and change.level == 2
        if is_dropping and was_awake and not self._reconciler.refusal:
            engine.state.weights = drop(engine.state.weights)

    async def _call_workers(self, engine: TrackedEngine, call: WorkerCall) -> list[Any]:
        state = engine.state
        is_any_current = any(each.state.is_current for each in self._reconciler.engines())
        needs_all = self._desired.weights.needs_all(state.weights, is_any_current)
        try:
            if needs_all and call.method == Method.START and self._uses(Transport.SPARSE_NCCL):
                raise BadRequestError(_NOTHING_TO_PATCH)
            results = await engine.call_workers(call, needs_all)
        except RaypoolError as error:
            if may_write(call):
                cause = None if isinstance(error, BadRequestError) else str(error)
                state.weights = fail_call(state.weights, call, cause)
            raise
        if may_write(call):
            state.weights = end_call(state.weights, call)
        state.has_transfer |= call.method == Method.INIT
        return results

    def _uses(self, transport: str) -> bool:
        return transport in str(self._args.get(Flag.WEIGHT_TRANSFER_CONFIG))

    def _raise_if_rejected(self, before: int) -> None:
        if self._desired.weights.rejections != before and (failure := self._desired.failure):
            raise RaypoolError(failure)

    def _running(self, engine: int | None) -> list[TrackedEngine]:
        indices = self._indices(engine)
        return [each for each in self._reconciler.engines() if each.index in indices]

    def _indices(self, engine: int | None) -> Sequence[int]:
        count = self._engine_count
        if not count:
            raise UnsupportedError("this pool has no engine, as engine.replicas is 0")
        if engine is not None and engine not in range(count):
            raise error_for(404, f"there is no engine {engine}; this pool has {count}")
        return range(count) if engine is None else [engine]
