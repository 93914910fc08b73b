"""Carries out the scaling policy."""

import asyncio
import time

from raypool.router.policy.admission import Ratio
from raypool.router.router import RouterReport
from raypool.supervisor.policy.scaling import Scaling
from raypool.supervisor.replicas import Replicas
from raypool.supervisor.roles import ENCODER


class Scaler:
    """Adds and removes encoders, to reach the number that the `Scaling` policy wants."""

    def __init__(self, replicas: Replicas) -> None:
        encoder, low = replicas.resolved.config.encoder, len(replicas.by_role[ENCODER])
        self._replicas = replicas
        self._policy = Scaling(encoder.scaling, low, encoder.max_replicas or low)
        self._served, self._reported_at = Ratio(), time.monotonic()
        self._leaving: set[asyncio.Task[None]] = set()

    def scale(self, report: RouterReport) -> None:
        replicas, now_s = self._replicas, time.monotonic()
        self._served.add(report.served_cost, now_s - self._reported_at)
        self._reported_at, load = now_s, report.load
        target = self._policy.observe(now_s, load.cost, self._served.value or 0, load.rate)
        staying = [replica for replica in replicas.by_role[ENCODER] if replica.state != "draining"]
        for _ in range(target - len(staying)):
            replicas.add_encoder()
        # Remove the encoders that do not serve first, and then those with the highest index.
        for replica in sorted(staying, key=lambda s: (s.state != "ready", s.index))[target:]:
            self._leaving.add(task := asyncio.create_task(replicas.remove_encoder(replica)))
            task.add_done_callback(self._leaving.discard)
