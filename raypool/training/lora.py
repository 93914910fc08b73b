"""Loads LoRA adapters on every engine. Their ids are given here, so front ends never collide."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from raypool.errors import BadRequestError, RaypoolError, UnavailableError, describe, error_for
from raypool.protocol.training import WEIGHTS, Adapter
from raypool.storage.adapter_copies import AdapterCopies
from raypool.training.members import RETRY_AFTER_S, Member, outcomes, raise_first
from raypool.training.state import Desired

logger = logging.getLogger(__name__)
_NOT_RUNNING = "no engine is running; see /v1/pool"


class Adapters:
    """The pool's adapters. It keeps a copy of each one's files, which new engines get.

    Every load has a new id. Requests that an engine has already taken keep the old id, so they
    cannot bring the old weights back under the new one.
    """

    def __init__(self, desired: Desired) -> None:
        self._desired = desired
        self._ids = count(1)
        self._copies = AdapterCopies()

    async def load(
        self, members: Sequence[Member], adapter: Adapter, in_place: bool, may_repeat: bool
    ) -> None:
        """All engines load it before any serves it, so a bad one leaves the old one in place."""
        loaded = self._desired.adapters.get(adapter.name)
        taken = f"The lora adapter '{adapter.name}' has already been loaded. To load it in place, "
        refusal = BadRequestError(f"{taken}set 'load_inplace' to True.")
        if loaded and not (in_place or may_repeat):
            raise refusal
        if any(WEIGHTS in member.order.rest.asleep for member in members):
            raise error_for(409, "an adapter cannot be loaded in sleep; wake the weights first")
        for member in members:
            member.served = None  # so that `bring` has it delete the copy, if that goes unused
        adapter = await self._copy_on(members, replace(adapter, id=next(self._ids)))
        is_same = loaded and replace(adapter, id=loaded.id) == loaded
        if is_same and not any(loaded in member.failed_adapters for member in members):
            return
        if loaded and not (in_place or is_same):
            raise refusal
        raise_first(members, await outcomes(m.ask("load_adapter", adapter) for m in members))
        await self._keep_copy(members, adapter)
        for member in members:
            member.adapters.add(adapter)
        self._desired.adapters[adapter.name] = adapter
        if loaded:
            await asyncio.to_thread(self._copies.delete, loaded.id)

    async def _copy_on(self, members: Sequence[Member], adapter: Adapter) -> Adapter:
        """Have each engine copy the files from its own node. The result has their digest."""
        found = await outcomes(member.ask("copy_adapter", adapter) for member in members)
        raise_first(members, found)
        if not (digests := {each for each in found if isinstance(each, str)}):
            raise UnavailableError(_NOT_RUNNING)
        if len(digests) > 1:
            raise BadRequestError(f"the engines' nodes have different files at {adapter.path}")
        return replace(adapter, digest=digests.pop())

    async def _keep_copy(self, members: Sequence[Member], adapter: Adapter) -> None:
        """Take the files from an engine, since this node need not have the adapter's path."""
        for member in (member for member in members if member.is_alive):
            try:
                files = await member.ask("adapter_files", adapter)
            except UnavailableError:
                continue
            try:
                return await asyncio.to_thread(self._copies.write, adapter.id, files)
            except OSError as error:
                self._copies.delete(adapter.id)
                cause = f"the supervisor cannot keep a copy of the adapter: {describe(error)}"
                raise RaypoolError(cause) from None
        raise UnavailableError(_NOT_RUNNING)

    async def unload(self, name: str, may_repeat: bool) -> None:
        if adapter := self._desired.adapters.pop(name, None):
            await asyncio.to_thread(self._copies.delete, adapter.id)
        elif not may_repeat:
            raise error_for(404, f"The lora adapter '{name}' cannot be found.")

    async def bring(self, member: Member, is_idle: bool) -> None:
        """Give an engine the desired adapters. If one fails, the engine serves all the rest."""
        desired = {*self._desired.adapters.values()}
        member.adapters &= desired
        failed = {each: why for each, why in member.failed_adapters.items() if each in desired}
        member.failed_adapters = failed
        for adapter in desired - member.adapters if is_idle else ():
            if adapter not in failed or failed[adapter][1] <= time.monotonic():
                await self._send(member, adapter)
        lacking = {adapter.name: cause for adapter, (cause, _) in failed.items()}
        for adapter in desired - member.adapters - failed.keys():
            lacking[adapter.name] = (
                f"engine {member.index} gets the adapter {adapter.name!r} when its weights are "
                "awake and idle"
            )
        if (served := (frozenset(member.adapters), lacking)) != member.served:
            await member.ask("serve_adapters", [*member.adapters], lacking)
            member.served = served

    def is_awaited_by(self, member: Member) -> bool:
        """Whether the engine has yet to try to load one of the adapters."""
        tried = member.adapters | member.failed_adapters.keys()
        return not tried.issuperset(self._desired.adapters.values())

    async def _send(self, member: Member, adapter: Adapter) -> None:
        member.served = None
        try:
            files = await asyncio.to_thread(self._copies.read, adapter.id)
            await member.ask("copy_adapter", adapter, files)
            await member.ask("load_adapter", adapter)
        except (RaypoolError, OSError) as error:
            cause = f"engine {member.index} lacks the adapter {adapter.name!r}: {describe(error)}"
            if adapter not in member.failed_adapters:
                logger.warning("Requests for an adapter go to the other engines, as %s", cause)
            member.failed_adapters[adapter] = cause, time.monotonic() + RETRY_AFTER_S
        else:
            member.failed_adapters.pop(adapter, None)
            member.adapters.add(adapter)

    def close(self) -> None:
        self._copies.close()
