"""Holds a tower and runs batches on it."""

import asyncio
from collections.abc import Sequence
from operator import getitem
from typing import TYPE_CHECKING, Any

from raypool.encoders.model_actor import ModelActor
from raypool.errors import (
    TOWER_IS_TRAINED,
    RaypoolError,
    StaleError,
    UnavailableError,
    UnsupportedError,
)
from raypool.protocol.encoder import Audit, BatchLimits, BatchReport, EncoderInfo
from raypool.protocol.engine import GpuShares
from raypool.protocol.media import TowerVersion
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.status import (
    EncoderStatus,
)
from raypool.protocol.stored import Measurement
from raypool.runtime.actor import stopwatch

if TYPE_CHECKING:
    from raypool.encoders.runner import BatchRunner


class Encoder(ModelActor):
    _runner: "BatchRunner | None" = None
    _tower: TowerVersion | None = ""
    """`None` while its weights are neither one version nor the next."""
    _is_asleep = False
    _measurement: Measurement | None = None

    async def start(self, resolved: ResolvedModel) -> EncoderInfo:
        def build() -> "BatchRunner":
            from raypool.encoders.runner import BatchRunner

            return BatchRunner(resolved)

        self._runner = await self._on_thread(build)
        return self._runner.info

    async def audit(self, limits: BatchLimits, file: bytes) -> Audit:
        from raypool.encoders.audit import audit

        assert self._runner is not None
        return await self._on_thread(audit, self._runner.backend, limits, file)

    async def measure(self, resolved: ResolvedModel) -> Measurement:
        """Describe the tower that the pool started with, for stored embeddings."""
        from raypool.encoders.probe import measure

        def run() -> Measurement:
            assert self._runner is not None
            if self._tower != "":
                raise UnsupportedError(TOWER_IS_TRAINED)
            if self._measurement is None:
                if self._is_asleep:
                    raise UnavailableError("the pool's encoders are asleep; wake the pool first")
                self._measurement = measure(self._runner.backend, resolved)
            return self._measurement

        return await self._on_thread(run)

    async def gpu_shares(self) -> GpuShares:
        assert self._runner is not None
        return await self._on_thread(self._runner.gpu_shares)

    async def encode(
        self,
        tower: TowerVersion,
        costs: Sequence[int],
        bucket: int | None,
        tiles: Sequence[int],
        *pixels: Any,
    ) -> tuple[Any, ...]:
        """A report, then one return value per image or tile. `tiles` picks from each of `pixels`.

        Each is then an object of its own, which the router owns and can evict alone.
        """
        runner = self._runner
        assert runner is not None

        def run() -> Any:
            self._check(tower)  # again, on the thread that changes the weights
            return runner.run(items, costs, bucket)

        self._check(tower)
        # Off the tower's thread, so while the batch before this one runs.
        pickles = [*map(getitem, pixels, tiles)]
        items = await asyncio.to_thread(self._watched, runner.unpack, pickles)
        outcomes, seconds = await self._on_thread(stopwatch, run)
        # Off it again, so while the next batch runs.
        results = await asyncio.to_thread(self._watched, runner.collect, outcomes)
        sizes = [r if isinstance(r, RaypoolError) else r.data.nbytes for r in results]
        rows = (None if isinstance(r, RaypoolError) else r for r in results)
        return BatchReport(sizes, seconds), *rows

    def _check(self, tower: TowerVersion) -> None:
        if self._is_asleep or tower != self._tower:
            raise StaleError("the encoder is asleep, or has another version of the tower")

    async def load_tower(self, tower: TowerVersion, checksum: str, written: Any) -> None:
        """Without `written`, it has those weights already."""

        def load() -> None:
            assert self._runner is not None
            self._tower = None
            if written is not None:
                self._runner.load_tower(memoryview(written), checksum)
            self._tower = tower

        await self._on_thread(load)

    async def set_asleep(self, is_asleep: bool) -> None:
        assert self._runner is not None
        self._is_asleep = True
        await self._on_thread(self._runner.sleep if is_asleep else self._runner.wake)
        self._is_asleep = is_asleep

    async def status(self) -> EncoderStatus:
        assert self._runner is not None
        graphs = self._runner.graph_status()
        return {
            **await super().status(),
            "graph_runs": graphs.graph_runs,
            "eager_runs": graphs.eager_runs,
            "graphs": graphs.graphs,
            "eager_reason": graphs.eager_reason,
            "weight_bytes": self._runner.info.weight_bytes,
            "asleep": self._is_asleep,
        }

    async def close(self) -> None:
        if self._runner is not None:
            await self._on_thread(self._runner.backend.close)
