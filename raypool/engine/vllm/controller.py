"""Brings an engine to the supervisor's target: paused, asleep, held, or on new weights."""

import asyncio
from dataclasses import replace

from vllm.v1.engine.async_llm import AsyncLLM

from raypool.engine.vllm.region_writer import RegionWriter
from raypool.errors import PausedError, StaleError, WakeError
from raypool.protocol.media import TowerVersion
from raypool.protocol.training import (
    KV_CACHE,
    MEMORY,
    EngineTarget,
    Pause,
    PauseChange,
    PauseMode,
    ReleaseKvCache,
    Sleep,
)


class EngineController:
    """Pauses, sleeps and resumes one vLLM engine.

    vLLM has a single paused state. The controller keeps it set while a trainer has paused the
    engine, or while the pool holds it (`EngineTarget.is_held`).
    """

    def __init__(self, llm: AsyncLLM, region_writer: RegionWriter) -> None:
        self._llm, self._region_writer, self._target = llm, region_writer, EngineTarget()
        self.is_paused, self._asleep = False, frozenset[str]()
        self._was_held = self._is_falling_asleep = False
        self._lock = asyncio.Lock()

    @property
    def updates(self) -> int:
        """How many updates of its weights the engine has followed."""
        return self._target.updates

    def check_open(self) -> None:
        """Raise `PausedError` if the engine refuses new requests."""
        if self._target.refusal:
            raise PausedError(self._target.refusal)
        if self._target.pause.refuses_requests:
            raise PausedError("Generation is paused. Please retry after it resumes.")

    def check_tower(self, tower: TowerVersion) -> None:
        """Raise unless a call that goes to the core now would find this tower in memory."""
        is_away = self._asleep or self._is_falling_asleep or self._target.is_held
        if is_away or tower != self._region_writer.tower:
            raise StaleError("the engine is asleep, or has another version of the tower")

    async def change_pause(self, change: PauseChange) -> None:
        """Carry out the one-off part of a change, such as aborting. `follow` wakes and resumes."""
        async with self._lock:
            before = self._target
            self._target = replace(before, pause=change.after(before.pause))
            try:
                await self._apply(change)
            except Exception:
                self._target = before
                raise

    async def _apply(self, change: PauseChange) -> None:
        match change:
            case Pause(mode, clear_cache):
                await self._llm.pause_generation(mode=self._safe(mode), clear_cache=clear_cache)
                self.is_paused = True
                # Switch to "keep", or vLLM would still refuse requests during a later hold.
                if mode != "keep":
                    await self._pause()
            case Sleep(level, mode, reset_connector):
                if self._safe(mode) == "wait":  # first, as a request may still need the tower
                    await self._llm.pause_generation(mode="wait", clear_cache=False)
                self._is_falling_asleep = True
                try:
                    await self._llm.sleep(level, self._safe(mode), reset_connector)
                finally:
                    self._is_falling_asleep = False
                self.is_paused, self._asleep = True, MEMORY if level else self._asleep
            case ReleaseKvCache(reset_connector):
                await self._llm.release_kv_cache_memory(reset_connector)
                self._asleep |= {KV_CACHE}

    def _safe(self, mode: PauseMode) -> PauseMode:
        """Turn "wait" into "keep" if the engine is held or asleep, as no request could finish."""
        return "keep" if mode == "wait" and (self._target.is_held or self._asleep) else mode

    async def follow(self, target: EngineTarget) -> None:
        """Bring the engine to the target's pause, sleep and version of the weights."""
        async with self._lock:
            llm, before = self._llm, self._target
            self._target = target
            may_run = not (target.is_held or target.pause.is_stopped)
            self._was_held |= target.is_held
            if not may_run and not self.is_paused:
                await self._pause()
            if target.pause.asleep - self._asleep:  # this engine replaces a sleeping one
                await self._apply(Sleep(1, "keep", reset_connector=False))
            if target.version != before.version:
                await llm.update_weight_version(target.version)
            if target.updates != before.updates:
                self._region_writer.tower = target.tower
                await self._pause(clear_cache=True)
            # A reload of the weights empties the encoder cache only on the workers' side.
            elif may_run and self._was_held:
                await llm.reset_encoder_cache()
            self._was_held &= not may_run
            # vLLM resumes once it is wholly awake, so wake the KV cache only if the engine may run.
            if waking := self._asleep - target.pause.asleep - {None if may_run else KV_CACHE}:
                try:
                    await llm.wake_up(sorted(waking))
                except Exception as error:  # such as when the trainer still has the memory
                    raise WakeError(f"it could not wake, and is still asleep: {error}") from None
                self._asleep -= waking
            if may_run and self.is_paused:
                await llm.resume_generation()
                self.is_paused = False

    async def reset_all(self) -> None:
        """Clear vLLM's caches. Running requests are preempted, and ask for embeddings again."""
        async with self._lock:
            try:
                await self._llm.pause_generation(mode="keep", clear_cache=True)
            finally:
                if not self.is_paused:
                    await self._llm.resume_generation()

    async def _pause(self, clear_cache: bool = False) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=clear_cache)
        self.is_paused = True
