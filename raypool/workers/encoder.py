"""Holds a tower and runs batches on it."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from operator import getitem
from typing import TYPE_CHECKING, Any

from raypool.core.ladder import Ladder
from raypool.errors import RaypoolError
from raypool.rpc.actor import stopwatch
from raypool.types import Audit, BatchReport, EncoderInfo, Resolved
from raypool.workers.base import Worker

if TYPE_CHECKING:
    from raypool.encoders.runner import BatchRunner


class Encoder(Worker):
    _runner: "BatchRunner | None" = None

    async def start(self, resolved: Resolved) -> EncoderInfo:
        def build() -> "BatchRunner":
            from raypool.encoders.runner import BatchRunner

            return BatchRunner(resolved)

        self._runner = await self._on_thread(build)
        return self._runner.info

    async def audit(self, ladder: Ladder, file: bytes) -> Audit:
        from raypool.encoders.audit import audit

        assert self._runner is not None
        return await self._on_thread(audit, self._runner.backend, ladder, file)

    async def free_gpu_share(self) -> float:
        assert self._runner is not None
        return await self._on_thread(self._runner.free_gpu_share)

    async def encode(
        self, costs: Sequence[int], rung: int | None, tiles: Sequence[int], *pixels: Any
    ) -> tuple[Any, ...]:
        """A report, then one return value per image or tile. `tiles` picks from each of `pixels`.

        Each is then an object of its own, which the router owns and can evict alone.
        """
        assert self._runner is not None
        # Off the tower's thread, so while the batch before this one runs.
        pickles = [*map(getitem, pixels, tiles)]
        items = await asyncio.to_thread(self._watched, self._runner.unpack, pickles)
        outcomes, seconds = await self._on_thread(stopwatch, self._runner.run, items, costs, rung)
        # Off it again, so while the next batch runs.
        results = await asyncio.to_thread(self._watched, self._runner.collect, outcomes)
        sizes = [r if isinstance(r, RaypoolError) else r.data.nbytes for r in results]
        rows = (None if isinstance(r, RaypoolError) else r for r in results)
        return BatchReport(sizes, seconds), *rows

    async def status(self) -> dict[str, Any]:
        assert self._runner is not None
        graphs = asdict(self._runner.graph_status())
        return await super().status() | graphs | {"weight_bytes": self._runner.info.weight_bytes}

    async def close(self) -> None:
        if self._runner is not None:
            await self._on_thread(self._runner.backend.close)
