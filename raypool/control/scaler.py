"""Carries out the scaling policy, and tells Ray's autoscaler what the pool lacks."""

import asyncio
import time

from raypool.control.launcher import ask_autoscaler
from raypool.control.replicas import Crew
from raypool.core.admission import Ratio
from raypool.core.placement import Demand, demand
from raypool.core.scaling import Scaling
from raypool.router.router import RouterReport


class Scaler:
    def __init__(self, crew: Crew) -> None:
        encoder, low = crew.resolved.config.encoder, len(crew.slots["encoder"])
        self._crew, self._low = crew, low
        self._policy = Scaling(encoder.scaling, low, encoder.max_replicas or low)
        self._served, self._reported_at = Ratio(), time.monotonic()
        self._asked: list[Demand] = []
        self._leaving: set[asyncio.Task[None]] = set()

    def scale(self, report: RouterReport) -> None:
        crew, now_s = self._crew, time.monotonic()
        self._served.add(report.served_cost, now_s - self._reported_at)
        self._reported_at, load = now_s, report.load
        target = self._policy.observe(now_s, load.cost, self._served.value or 0, load.rate)
        staying = [slot for slot in crew.slots["encoder"] if slot.state != "draining"]
        for _ in range(target - len(staying)):
            crew.add_encoder()
        # Those that do not serve go first, then the newest.
        for slot in sorted(staying, key=lambda s: (s.state != "ready", s.index))[target:]:
            self._leaving.add(task := asyncio.create_task(crew.remove_encoder(slot)))
            task.add_done_callback(self._leaving.discard)

    async def ask_for_nodes(self) -> None:
        """While the pool has grown or a slot has no node. The request covers all that it holds."""
        crew, wanted = self._crew, []
        if self._policy.target > self._low or any(slot.state == "waiting" for slot in crew):
            seats = {role: [slot.seat for slot in slots] for role, slots in crew.slots.items()}
            wanted = demand(crew.resolved.config, seats)
        if wanted != self._asked:
            self._asked = wanted
            await asyncio.to_thread(ask_autoscaler, wanted)

    def stop(self) -> None:
        if self._asked:
            ask_autoscaler([])
