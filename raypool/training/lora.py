"""Loads LoRA adapters on every engine. Their ids are given here, so front ends never collide."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from raypool.engine.actor import Engine
from raypool.errors import BadRequestError, RaypoolError, UnavailableError, describe, error_for
from raypool.protocol.training import WEIGHTS, Adapter
from raypool.storage.adapter_copies import AdapterCopies
from raypool.training.actors import TrackedEngine, outcomes, raise_first
from raypool.training.state import RETRY_AFTER_S, Desired, LoadFailure, ServedAdapters

logger = logging.getLogger(__name__)
_NOT_RUNNING = "no engine is running; see /v1/pool"


class Adapters:
    """The pool's adapters, with a copy of each one's files for the engines that start later.

    Every load gets a new id. Requests that an engine has already taken keep the old id, so they
    cannot bring the old weights back under the new id.
    """

    def __init__(self, desired: Desired) -> None:
        self._desired = desired
        self._ids = count(1)
        self._copies = AdapterCopies()

    async def load(
        self, engines: Sequence[TrackedEngine], adapter: Adapter, in_place: bool, may_repeat: bool
    ) -> None:
        """Load an adapter on all engines before any serves it, so a bad one replaces nothing."""
        loaded = self._desired.adapters.get(adapter.name)
        taken = f"The lora adapter '{adapter.name}' has already been loaded. To load it in place, "
        refusal = BadRequestError(f"{taken}set 'load_inplace' to True.")
        if loaded and not (in_place or may_repeat):
            raise refusal
        if any(WEIGHTS in engine.state.followed.pause.asleep for engine in engines):
            raise error_for(409, "an adapter cannot be loaded in sleep; wake the weights first")
        for engine in engines:
            engine.state.served = None  # so that the engine deletes its copy, if that goes unused
        adapter = await self._copy_on(engines, replace(adapter, id=next(self._ids)))
        is_same = loaded and replace(adapter, id=loaded.id) == loaded
        if is_same and not any(loaded in engine.state.adapter_failures for engine in engines):
            return
        if loaded and not (in_place or is_same):
            raise refusal
        changes_tower = await outcomes(e.call(Engine.load_adapter, adapter) for e in engines)
        raise_first(engines, changes_tower)
        adapter = replace(adapter, changes_tower=True in changes_tower)
        await self._keep_copy(engines, adapter)
        for engine in engines:
            engine.state.adapters.add(adapter)
        self._desired.adapters[adapter.name] = adapter
        if loaded:
            await asyncio.to_thread(self._copies.delete, loaded.id)

    async def unload(self, name: str, may_repeat: bool) -> None:
        if adapter := self._desired.adapters.pop(name, None):
            await asyncio.to_thread(self._copies.delete, adapter.id)
        elif not may_repeat:
            raise error_for(404, f"The lora adapter '{name}' cannot be found.")

    async def send(self, engine: TrackedEngine, adapter: Adapter) -> None:
        """Give one engine an adapter that the pool already has, and record any failure."""
        state = engine.state
        state.served = None
        try:
            files = await asyncio.to_thread(self._copies.read, adapter.id)
            await engine.call(Engine.copy_adapter, adapter, files)
            await engine.call(Engine.load_adapter, adapter)
        except (RaypoolError, OSError) as error:
            cause = f"engine {engine.index} lacks the adapter {adapter.name!r}: {describe(error)}"
            if adapter not in state.adapter_failures:
                logger.warning("Requests for an adapter go to the other engines, as %s", cause)
            state.adapter_failures[adapter] = LoadFailure(cause, time.monotonic() + RETRY_AFTER_S)
        else:
            state.adapter_failures.pop(adapter, None)
            state.adapters.add(adapter)

    async def serve(self, engine: TrackedEngine, served: ServedAdapters) -> None:
        """Have an engine serve these adapters, and forget the ones that were unloaded."""
        state = engine.state
        await engine.call(Engine.serve_adapters, [*served.loaded], served.lacking)
        state.served = served
        state.adapters = {*served.loaded}
        for adapter in state.adapter_failures.keys() - self._desired.adapters.values():
            del state.adapter_failures[adapter]

    def close(self) -> None:
        self._copies.close()

    async def _copy_on(self, engines: Sequence[TrackedEngine], adapter: Adapter) -> Adapter:
        """Have each engine copy the files from its own node. The result has their digest."""
        found = await outcomes(
            engine.call(Engine.copy_adapter, adapter, None) for engine in engines
        )
        raise_first(engines, found)
        if not (digests := {each for each in found if isinstance(each, str)}):
            raise UnavailableError(_NOT_RUNNING)
        if len(digests) > 1:
            raise BadRequestError(f"the engines' nodes have different files at {adapter.path}")
        return replace(adapter, digest=digests.pop())

    async def _keep_copy(self, engines: Sequence[TrackedEngine], adapter: Adapter) -> None:
        """Take the files from an engine, since this node need not have the adapter's path."""
        for engine in (engine for engine in engines if engine.actor.is_alive):
            try:
                files = await engine.call(Engine.adapter_files, adapter)
            except UnavailableError:
                continue
            try:
                return await asyncio.to_thread(self._copies.write, adapter.id, files)
            except OSError as error:
                self._copies.delete(adapter.id)
                cause = f"the supervisor cannot keep a copy of the adapter: {describe(error)}"
                raise RaypoolError(cause) from None
        raise UnavailableError(_NOT_RUNNING)
