"""Brings an engine to the supervisor's order: paused, asleep, held, or on new weights."""

import asyncio
from dataclasses import replace

from vllm.v1.engine.async_llm import AsyncLLM

from raypool.engine.vllm.region_writer import RegionWriter
from raypool.errors import PausedError, WakeError
from raypool.protocol.training import (
    KV_CACHE,
    MEMORY,
    Pause,
    PauseChange,
    PauseMode,
    ReleaseKvCache,
    Sleep,
)
from raypool.training.state import EngineTarget


class EngineController:
    """vLLM has one pause, which here serves the trainer and the pool's hold alike."""

    def __init__(self, llm: AsyncLLM, region_writer: RegionWriter) -> None:
        self._llm, self._region_writer, self._order = llm, region_writer, EngineTarget()
        self._is_paused, self._asleep = False, frozenset[str]()
        self._was_held = False
        self._lock = asyncio.Lock()

    @property
    def is_paused(self) -> bool:
        return self._is_paused

    def check_open(self) -> None:
        if self._order.refusal:
            raise PausedError(self._order.refusal)
        if self._order.rest.refuses:
            raise PausedError("Generation is paused. Please retry after it resumes.")

    async def rest(self, change: PauseChange) -> None:
        """The part of a change that happens once. Waking and resuming are left to `follow`."""
        async with self._lock:
            before = self._order
            self._order = replace(before, rest=change.after(before.rest))
            try:
                await self._rest(change)
            except Exception:
                self._order = before
                raise

    async def _rest(self, change: PauseChange) -> None:
        match change:
            case Pause(mode, clear_cache):
                await self._llm.pause_generation(mode=self._safe(mode), clear_cache=clear_cache)
                self._is_paused = True
                if mode != "keep":  # or vLLM would go on refusing in a hold that follows
                    await self._pause()
            case Sleep(level, mode, reset_connector):
                await self._llm.sleep(level, self._safe(mode), reset_connector)
                self._is_paused, self._asleep = True, MEMORY if level else self._asleep
            case ReleaseKvCache(reset_connector):
                await self._llm.release_kv_cache_memory(reset_connector)
                self._asleep |= {KV_CACHE}

    def _safe(self, mode: PauseMode) -> PauseMode:
        """Requests cannot be waited for while they must not run."""
        return "keep" if mode == "wait" and (self._order.is_held or self._asleep) else mode

    async def follow(self, order: EngineTarget) -> None:
        async with self._lock:
            before, self._order, llm = self._order, order, self._llm
            may_run = not (order.is_held or order.rest.is_resting)
            self._was_held |= order.is_held
            if not may_run and not self._is_paused:
                await self._pause()
            if order.rest.asleep - self._asleep:  # it has replaced an engine that slept
                await self._rest(Sleep(1, "keep", reset_connector=False))
            if order.version != before.version:
                await llm.update_weight_version(order.version)
            if order.updates != before.updates:
                self._region_writer.tower = order.tower
                await self._pause(clear_cache=True)
            elif may_run and self._was_held:  # a reload empties the workers' half of this cache
                await llm.reset_encoder_cache()
            self._was_held &= not may_run
            # vLLM resumes as soon as it is wholly awake, so the KV cache wakes only for that.
            if waking := self._asleep - order.rest.asleep - {None if may_run else KV_CACHE}:
                try:
                    await llm.wake_up(sorted(waking))
                except Exception as error:  # such as when the trainer still has the memory
                    raise WakeError(f"it could not wake, and sleeps on: {error}") from None
                self._asleep -= waking
            if may_run and self._is_paused:
                await llm.resume_generation()
                self._is_paused = False

    async def reset_all(self) -> None:
        """Running requests are preempted, and go on from nothing, asking for their rows again."""
        async with self._lock:
            try:
                await self._llm.pause_generation(mode="keep", clear_cache=True)
            finally:
                if not self._is_paused:
                    await self._llm.resume_generation()

    async def _pause(self, clear_cache: bool = False) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=clear_cache)
        self._is_paused = True
