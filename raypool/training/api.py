"""A trainer's calls, to every engine or to one. Each changes the desired state, and reconciles."""

from collections.abc import Sequence
from typing import Any

from raypool.errors import (
    BadRequestError,
    RaypoolError,
    UnavailableError,
    UnsupportedError,
    error_for,
)
from raypool.protocol.training import WEIGHTS, Adapter, PauseChange, PauseState, Sleep
from raypool.supervisor.replicas import Replicas
from raypool.training.members import Member, outcomes, raise_first
from raypool.training.reconciler import Reconciler
from raypool.training.weights import INIT, SHUTDOWN, START, WorkerCall

_NOT_RUNNING = "no engine that this call is for is running; see /v1/pool"
_NOTHING_TO_PATCH = "the weights that sparse_nccl would patch are lost; call reload_weights first"


class Training:
    def __init__(self, replicas: Replicas, reconciler: Reconciler) -> None:
        self._reconciler, self._desired = reconciler, replicas.desired
        self._args = replicas.resolved.config.engine.args
        self._count = len(replicas.by_role["engine"])

    async def rests(self, engine: int | None) -> list[PauseState]:
        return [self._desired.rests[index] for index in self._indices(engine)]

    async def rest(self, change: PauseChange, engine: int | None) -> list[PauseState]:
        """It holds for an engine that is being replaced, too."""
        rests, running = self._desired.rests, {m.index: m for m in self._reconciler.members()}
        indices, rejections = self._indices(engine), self._desired.weights.rejections
        members = [running[index] for index in indices if index in running]
        for index in {*indices} - running.keys():
            rests[index] = change.after(rests[index])
        results = await outcomes(self._rest(member, change) for member in members)
        await self._reconciler.run()
        raise_first(members, results)
        raise_first(members, [member.wake_error for member in members])
        self._raise_if_rejected(rejections)  # an update that was made in the pause that ends
        return await self.rests(engine)

    async def _rest(self, member: Member, change: PauseChange) -> None:
        member.wake_error = None
        was_awake = WEIGHTS not in self._desired.rests[member.index].asleep
        await member.rest(change, self._desired)
        is_dropping = isinstance(change, Sleep) and change.level == 2
        if is_dropping and was_awake and not self._reconciler.refusal:
            member.copy.drop()

    async def call(self, call: WorkerCall) -> list[Any]:
        """The results of all ranks, engine by engine."""
        reconciler, weights = self._reconciler, self._desired.weights
        indices, rejections = self._indices(call.engine), weights.rejections
        is_on_disk = self._uses("sparse_disk")
        if reconciler.refusal:
            raise UnsupportedError(reconciler.refusal)
        await reconciler.run()  # so that a new engine has been measured, and has caught up
        async with reconciler.lock:
            members = [member for member in reconciler.members() if member.index in indices]
            if call.may_write:
                weights.is_addressed = call.engine is not None
                await reconciler.hold(members)
            elif call.method == INIT and not is_on_disk and len(members) < len(indices):
                # The others would wait for it in their rendezvous, until they were taken for stuck.
                raise UnavailableError("an engine is being replaced; try again when it runs")
        # An engine that is out of the roster takes part, but its failure spoils nothing.
        is_current = [member.copy.is_current for member in members]
        results = await outcomes(self._call(member, call) for member in members)
        await reconciler.run()
        counted = [i for i in range(len(members)) if is_current[i] or not any(is_current)]
        raise_first([members[i] for i in counted], [results[i] for i in counted])
        if not (answers := [each for each in results if isinstance(each, list)]):
            raise UnavailableError(_NOT_RUNNING)
        self._raise_if_rejected(rejections)
        if call.method in (INIT, SHUTDOWN):
            reconciler.transfer = call if is_on_disk and call.method == INIT else None
        return [result for ranks in answers for result in ranks]

    def _uses(self, transport: str) -> bool:
        return transport in str(self._args.get("weight_transfer_config"))

    def _raise_if_rejected(self, before: int) -> None:
        if self._desired.weights.rejections != before and (failure := self._desired.failure):
            raise RaypoolError(failure)

    async def _call(self, member: Member, call: WorkerCall) -> list[Any]:
        copies = [each.copy for each in self._reconciler.members()]
        needs_all = self._desired.weights.needs_all(member.copy, copies)
        try:
            if needs_all and call.method == START and self._uses("sparse_nccl"):
                raise BadRequestError(_NOTHING_TO_PATCH)
            results = await member.call_workers(call, needs_all)
        except RaypoolError as error:
            if call.may_write:
                member.copy.fail(call, None if isinstance(error, BadRequestError) else str(error))
            raise
        if call.may_write:
            member.copy.succeed(call)
        member.has_transfer |= call.method == INIT
        return results

    async def server_info(self, config_format: str, engine: int | None) -> bytes:
        """From an engine, in the roster or not, as a trainer asks before it sends any weights."""
        for member in self._reconciler.members():
            if member.index in self._indices(engine):
                return await member.ask("server_info", config_format)
        raise UnavailableError(_NOT_RUNNING)

    async def version(self) -> str:
        return self._desired.weights.version

    async def set_version(self, version: str) -> None:
        self._desired.weights.version = version
        for member in self._reconciler.members():
            member.copy.version = None
        await self._reconciler.run()

    async def load_adapter(self, adapter: Adapter, in_place: bool, may_repeat: bool) -> None:
        """`may_repeat` is for a trainer that tells each engine, since each call reaches all."""
        if not self._args.get("enable_lora"):
            raise UnsupportedError("this pool takes no adapters; start it with --enable-lora")
        if not adapter.name or not adapter.path:
            raise BadRequestError("Both 'lora_name' and 'lora_path' must be provided.")
        self._indices(None)
        try:
            async with self._reconciler.lock:
                members = self._reconciler.members()
                await self._reconciler.adapters.load(members, adapter, in_place, may_repeat)
        finally:
            await self._reconciler.run()

    async def unload_adapter(self, name: str, may_repeat: bool) -> None:
        async with self._reconciler.lock:
            await self._reconciler.adapters.unload(name, may_repeat)
        await self._reconciler.run()

    def _indices(self, engine: int | None) -> Sequence[int]:
        if not self._count:
            raise UnsupportedError("this pool has no engine, as engine.replicas is 0")
        if engine is not None and engine not in range(self._count):
            raise error_for(404, f"there is no engine {engine}; this pool has {self._count}")
        return range(self._count) if engine is None else [engine]
