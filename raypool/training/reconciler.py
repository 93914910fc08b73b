"""Brings engines and encoders to the desired state, after a trainer's call or an actor's start."""

import asyncio
import logging
import time
from collections.abc import Sequence

from raypool.errors import RaypoolError
from raypool.supervisor.replicas import Replicas
from raypool.training.lora import Adapters
from raypool.training.members import Member, outcomes
from raypool.training.towers import Towers
from raypool.training.weights import RELOAD, Checksums, Copy, Weights, WorkerCall

logger = logging.getLogger(__name__)
_NOT_UPDATABLE = (
    "this pool's engines have dropped their towers, so it takes no weight update and no "
    "collective_rpc; start it with `engine.updatable: true` or VLLM_SERVER_DEV_MODE=1"
)


class Reconciler:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas, self.desired = replicas, replicas.desired
        self._config, self._members = replicas.resolved.config, list[Member]()
        self._first = (replicas.by_role["encoder"] or replicas.by_role["preprocessor"])[0].info
        self._towers, self.adapters = Towers(replicas, self._first), Adapters(self.desired)
        self.lock = asyncio.Lock()
        """Held while actors are brought up to date, and never during a trainer's own call."""
        self.refusal: str | None = _NOT_UPDATABLE
        """Why it takes no updates, if so."""
        self.transfer: WorkerCall | None = None
        """How the trainer has set up its transport, if a new engine can do the same alone."""

    async def start(self) -> None:
        if self._config.engine.updatable and self.members():
            self.refusal = await self._measure_first()
            if self.refusal:
                logger.warning("%s", self.refusal)
        await self.run()

    async def _measure_first(self) -> str | None:
        names, members = self._first.tower_names, self.members()
        first, *others = await outcomes(member.ask("checksums", names) for member in members)
        if isinstance(first, RaypoolError):
            return f"this pool takes no weight update, as it cannot read its weights: {first}"
        if any(other != first for other in others):
            return "this pool takes no weight update, as its engines hold theirs in unlike forms"
        fixed = None
        if names is None:
            fixed = f"the {self._config.encoder.backend} backend does not run the engines' tower"
        elif first.tower != self._first.tower_checksum:
            fixed = "the engines hold it in another form than the encoders, such as in shards"
        self.desired.weights = Weights(first, fixed)
        for member in members:
            member.copy.measure(first)
        return None

    def members(self) -> list[Member]:
        known = {member.replica: member for member in self._members if member.is_alive}
        self._members = [
            known.get(replica) or Member(replica, replica.instance, Copy(replica.index))
            for replica in self._replicas.by_role["engine"]
            if replica.is_running and replica.instance
        ]
        return self._members

    async def run(self) -> None:
        async with self.lock:
            await self._order()  # first, as it may wake the weights that are to be measured
            await outcomes(map(self._measure, self.members()))
            self._settle()
            await outcomes(map(self._catch_up, self.members()))
            await outcomes(map(self._bring_adapters, self.members()))
            self._settle()
            await self._towers.follow(next(filter(self._can_give_tower, self.members()), None))
            await self._order()
            for member in self.members():
                self._publish(member)

    async def _order(self) -> None:
        """One that is pausing is left to that call, which ends in another run."""
        await asyncio.gather(*(m.follow(self.desired) for m in self.members() if not m.change))

    async def hold(self, members: Sequence[Member]) -> None:
        """Before a call that may write. It returns once these engines compute nothing."""
        for member in members:
            member.copy.begin()
        self._settle()
        await asyncio.gather(*(member.follow(self.desired) for member in members))

    def _settle(self) -> None:
        before = self.desired.failure
        self.desired.weights.settle([member.copy for member in self.members()])
        if (failure := self.desired.failure) and failure != before:
            logger.warning("A weight update failed, and %s", failure)
            self._replicas.events.note(time.time(), "weight update failed", failure)

    async def _measure(self, member: Member) -> None:
        if self.refusal:
            member.copy.measure(Checksums())
        elif member.is_idle(self.desired) and member.copy.is_due(member.order.rest.is_resting):
            try:
                member.copy.measure(await member.ask("checksums", self._first.tower_names))
            except RaypoolError as error:
                member.fail(f"its weights could not be read: {error}")

    async def _catch_up(self, member: Member) -> None:
        """Replay on a new engine what can be: the transport's set-up, and the update."""
        copy, weights = member.copy, self.desired.weights
        is_idle = member.is_idle(self.desired)
        if self.transfer and is_idle and not member.has_transfer:
            member.has_transfer = True
            await member.call_workers(self.transfer)
        is_due = weights.state == "settled" and member.replayed != weights.updates
        if is_idle and is_due and copy.checksums and not copy.is_current:
            member.replayed = weights.updates
            member.lacks_weights = await self._replay(member)

    async def _bring_adapters(self, member: Member) -> None:
        await self.adapters.bring(member, member.is_idle(self.desired))

    async def _replay(self, member: Member) -> str:
        """Returns why the engine still lacks the weights, for if it does.

        Any other call might wait for a trainer that is not sending, or join a later transfer.
        """
        calls = self.desired.weights.calls
        is_from_disk = bool(calls) and (
            not calls[0].args and calls[0].kwargs.keys() <= {"weights_path"}
            if calls[0].method == RELOAD
            else self.transfer is not None
        )
        if not is_from_disk:
            return "only the trainer has them"
        try:
            for worker_call in calls:
                await member.call_workers(worker_call)
            return "the files of the last update have changed"
        except RaypoolError as error:
            return f"the last update failed on it: {error}"
        finally:
            member.copy.checksums = None
            await self._measure(member)

    def _can_give_tower(self, member: Member) -> bool:
        return member.is_idle(self.desired) and member.copy.checksums == self.desired.weights.agreed

    def _publish(self, member: Member) -> None:
        has_order = member.order == self.desired.order(member.copy)
        if member.copy.is_current and self.adapters.is_awaited_by(member):
            member.replica.fall_behind("it gets its adapters when its weights are awake and idle")
        elif member.copy.is_current:
            if has_order:
                member.replica.behind = None
        elif member.lacks_weights:
            cause = f"it lacks the current weights ({member.lacks_weights}); send them again"
            member.replica.fall_behind(cause, is_stranded=True)
        else:
            member.replica.fall_behind("it waits for the end of a sleep or of an update")
