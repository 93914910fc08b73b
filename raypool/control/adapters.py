"""Loads LoRA adapters on every engine. Their ids are given here, so front ends never collide."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from raypool.control.members import RETRY_AFTER_S, Member, outcomes, raise_first
from raypool.core.desired import Desired
from raypool.core.rest import WEIGHTS
from raypool.errors import BadRequestError, RaypoolError, UnavailableError, error_for
from raypool.types import Adapter


class Adapters:
    def __init__(self, desired: Desired) -> None:
        self._desired, self._ids, self._loads = desired, count(1), count(1)

    async def load(
        self, members: Sequence[Member], adapter: Adapter, in_place: bool, may_repeat: bool
    ) -> None:
        """All engines check it before any takes it, so a bad one leaves the old one in place."""
        loaded = self._desired.adapters.get(adapter.name)
        taken = f"The lora adapter '{adapter.name}' has already been loaded. To load it in place, "
        refusal = BadRequestError(f"{taken}set 'load_inplace' to True.")
        if loaded and not (in_place or may_repeat):
            raise refusal
        if any(WEIGHTS in member.order.rest.asleep for member in members):
            raise error_for(409, "an adapter cannot be loaded in sleep; wake the weights first")
        adapter = replace(adapter, id=loaded.id if loaded else next(self._ids))
        found = await outcomes(member.ask("inspect_adapter", adapter) for member in members)
        raise_first(members, found)
        if not (digests := {each for each in found if isinstance(each, str)}):
            raise UnavailableError("no engine is running; see /v1/pool")
        if len(digests) > 1:
            raise BadRequestError(f"the engines' nodes have different files at {adapter.path}")
        adapter = replace(adapter, digest=digests.pop(), load=next(self._loads))
        if loaded and replace(adapter, load=loaded.load) == loaded:
            adapter = loaded
        elif loaded and not in_place:
            raise refusal
        fresh = [member for member in members if member.adapters.get(adapter.name) != adapter]
        added = await outcomes(self._add(member, adapter) for member in fresh)
        if len(fresh) == len(members) and None not in added:  # so none has changed
            raise_first(fresh, added)
        self._desired.adapters[adapter.name] = adapter

    def unload(self, name: str, may_repeat: bool) -> None:
        if self._desired.adapters.pop(name, None) is None and not may_repeat:
            raise error_for(404, f"The lora adapter '{name}' cannot be found.")

    async def bring(self, member: Member, is_idle: bool) -> None:
        """Give it the desired adapters, or note why that cannot be done."""
        desired = self._desired.adapters
        lacking = [each for each in desired.values() if member.adapters.get(each.name) != each]
        for name in member.adapters.keys() - desired.keys():
            await member.ask("remove_adapter", name)
            del member.adapters[name]
        if lacking and not is_idle:
            member.lacks_adapter = "it gets its adapters when its weights are awake and idle"
            return
        for adapter in lacking:
            failed, retry_at_s = member.failed_adapter or (None, 0)
            if adapter == failed and time.monotonic() < retry_at_s:
                return
            try:
                if await member.ask("inspect_adapter", adapter) != adapter.digest:
                    raise RaypoolError(f"the files at {adapter.path} have changed")
                await self._add(member, adapter)
            except RaypoolError as error:
                cause = (
                    f"it lacks the adapter {adapter.name!r} ({error}); load or unload that again"
                )
                member.lacks_adapter = cause
                member.failed_adapter = adapter, time.monotonic() + RETRY_AFTER_S
                return
        member.lacks_adapter = None

    async def _add(self, member: Member, adapter: Adapter) -> None:
        await member.ask("add_adapter", adapter)
        member.adapters[adapter.name] = adapter
