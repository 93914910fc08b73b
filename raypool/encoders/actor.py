"""The encoder actor."""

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
from raypool.protocol.status import EncoderStatus
from raypool.protocol.stored import Measurement
from raypool.runtime.actor import BEHIND_TOKENS, stopwatch

if TYPE_CHECKING:
    from raypool.encoders.runner import BatchRunner


class Encoder(ModelActor):
    """The Ray actor that holds a tower and runs batches on it."""

    niceness = BEHIND_TOKENS
    _runner: "BatchRunner"
    _tower: TowerVersion | None = ""
    """The version of the tower's weights, or `None` while an update is incomplete."""
    _is_asleep = False
    _measurement: Measurement | None = None

    async def start(
        self, resolved: ResolvedModel, shares_gpu: bool = False, limits: BatchLimits | None = None
    ) -> EncoderInfo:
        """`limits` are those of the running pool, if the encoder joins one."""

        def build() -> "BatchRunner":
            from raypool.encoders.runner import BatchRunner

            return BatchRunner(resolved, shares_gpu, limits)

        self._runner = await self._on_thread(build)
        return self._runner.info

    async def audit(self, limits: BatchLimits, file: bytes) -> Audit:
        from raypool.encoders.audit import audit

        return await self._on_thread(audit, self._runner.backend, limits, file)

    async def measure(self, resolved: ResolvedModel) -> Measurement:
        """Describe the tower that the pool started with, for stored embeddings."""
        from raypool.encoders.probe import measure

        def run() -> Measurement:
            if self._tower != "":
                raise UnsupportedError(TOWER_IS_TRAINED)
            if self._measurement is None:
                if self._is_asleep:
                    raise UnavailableError("the pool's encoders are asleep; wake the pool first")
                self._measurement = measure(self._runner.backend, resolved)
            return self._measurement

        return await self._on_thread(run)

    async def gpu_shares(self) -> GpuShares:
        return await self._on_thread(self._runner.gpu_shares)

    async def encode(
        self,
        tower: TowerVersion,
        costs: Sequence[int],
        bucket: int | None,
        tiles: Sequence[int],
        *pixels: Any,
    ) -> tuple[Any, ...]:
        """Encode a batch. Returns a `BatchReport`, then the embeddings of each item or tile.

        Each of `pixels` is a list of pickled pieces, and `tiles` has the index to take from each
        list. Each return value becomes its own Ray object, which the router owns and can evict
        alone.
        """

        def run() -> Any:
            self._check(tower)  # again, on the thread that changes the weights
            return self._runner.run(items, costs, bucket)

        self._check(tower)
        # Unpack on another thread, so that the tower can run the previous batch meanwhile.
        pickles = [*map(getitem, pixels, tiles)]
        items = await asyncio.to_thread(self._watched, self._runner.unpack, pickles)
        outcomes, seconds = await self._on_thread(stopwatch, run)
        # Collect on another thread too, so that the tower can run the next batch meanwhile.
        results = await asyncio.to_thread(self._watched, self._runner.collect, outcomes)
        sizes = [r if isinstance(r, RaypoolError) else r.data.nbytes for r in results]
        rows = (None if isinstance(r, RaypoolError) else r for r in results)
        return BatchReport(sizes, seconds), *rows

    def _check(self, tower: TowerVersion) -> None:
        if self._is_asleep or tower != self._tower:
            raise StaleError("the encoder is asleep, or has another version of the tower")

    async def load_tower(self, tower: TowerVersion, checksum: str, written: Any) -> None:
        """Switch to this version of the weights. `written` is `None` if the encoder has them."""

        def load() -> None:
            self._tower = None
            if written is not None:
                self._runner.load_tower(memoryview(written), checksum)
            self._tower = tower

        await self._on_thread(load)

    async def note_load(self, is_loaded: bool) -> None:
        self._runner.backend.pause_background_work(is_loaded)

    async def set_asleep(self, is_asleep: bool) -> None:
        self._is_asleep = True
        await self._on_thread(self._runner.sleep if is_asleep else self._runner.wake)
        self._is_asleep = is_asleep

    async def status(self) -> EncoderStatus:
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
        if hasattr(self, "_runner"):  # an encoder that never started has nothing to close
            await self._on_thread(self._runner.backend.close)
