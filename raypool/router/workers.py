"""The router's queues, and the calls that take their work to preprocessors and encoders."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ray import ObjectRef
from ray.actor import ActorHandle

from raypool.config import Config
from raypool.errors import DiedError, LostError, RaypoolError, StaleError
from raypool.protocol.encoder import BatchLimits, BatchReport, FileReport
from raypool.protocol.media import (
    Encoded,
    Forecast,
    KeyedFile,
    Layout,
    Prepared,
    TowerVersion,
    entry_bytes,
)
from raypool.router.engine_work import EngineWork
from raypool.router.meter import Meter
from raypool.router.policy.admission import counted_bytes
from raypool.router.policy.affinity import Affinity
from raypool.router.policy.budgets import Budgets
from raypool.router.policy.packing import Batch, Packer
from raypool.router.store import Store
from raypool.router.work_queue import Job, WorkQueue
from raypool.runtime.calls import call

_ONE_AT_A_TIME = BatchLimits((), max_cost=1)
_Made: TypeAlias = tuple[BatchReport, list[ObjectRef]]
"""What a call to encode returns: its report, and the ref of each piece's embeddings."""


@dataclass(frozen=True)
class Piece:
    """The unit of work for an encoder: a whole item, or one of its tiles."""

    image: Prepared
    index: int
    is_first: bool
    """Whether this is the item's first uncached piece, so that the item is counted only once."""


class Workers:
    """Sends queued work to the preprocessors and encoders, and puts the results in the `Store`."""

    def __init__(
        self,
        config: Config,
        budgets: Budgets,
        limits: BatchLimits,
        preprocessors: Sequence[ActorHandle],
        encoders: Sequence[ActorHandle],
        affinity: Affinity,
    ) -> None:
        self._budgets, tries = budgets, config.recovery.max_tries
        self.store, self.meter = Store(budgets), Meter()
        packer = Packer(limits, encoders, config.router.max_wait_ms / 1000)
        self.encoding = WorkQueue[Piece, Encoded]("encoder", packer, self._encode_batch, tries)
        self.preparing = WorkQueue[KeyedFile, Prepared](
            "preprocessor", Packer(_ONE_AT_A_TIME, preprocessors), self._prepare_files, tries
        )
        self.forecasting = WorkQueue[KeyedFile, Forecast](
            "preprocessor", Packer(_ONE_AT_A_TIME, preprocessors), self._forecast_clip, tries
        )
        self.engines = EngineWork(self.store, self.meter, affinity)
        self.engines.is_encoding = self.encoding.in_flight.__contains__
        self.engines.on_progress = self.encoding.on_progress = self.preparing.dispatch
        packer.engine_load = affinity.load

    def set_actors(
        self,
        preprocessors: Sequence[ActorHandle],
        encoders: Sequence[ActorHandle],
        hosts: Mapping[ActorHandle, int],
        engines: Mapping[int, ActorHandle],
    ) -> None:
        """Replace the workers. A worker that is left out finishes its batches, and gets no more."""
        self.engines.set_engines(engines)
        self.encoding.packer.hosts = hosts
        self.encoding.set_workers(encoders)
        self.preparing.set_workers(preprocessors)
        self.forecasting.set_workers(preprocessors)

    def set_tower(self, tower: TowerVersion) -> None:
        if tower != self.store.tower:
            self.store.set_tower(tower)
            self.engines.note_reset()

    def is_using(self, encoder: ActorHandle) -> bool:
        packer = self.encoding.packer
        return encoder in packer.workers or packer.outstanding_cost(encoder) > 0

    async def _prepare_files(
        self, batch: Batch[ActorHandle], jobs: list[Job[KeyedFile]]
    ) -> list[Prepared | RaypoolError]:
        prepare = batch.worker.prepare.options(num_returns=1 + len(jobs))
        described = [replace(job.subject, file=None) for job in jobs]
        reported, *refs = prepare.remote(described, *(job.subject.file for job in jobs))
        reports: list[FileReport | RaypoolError] = await call(reported, "preprocessor")
        results: list[Prepared | RaypoolError] = []
        for job, pixels, report in zip(jobs, refs, reports, strict=True):
            if isinstance(report, RaypoolError):
                results.append(report)
                continue
            self.meter.prepared(report)
            nbytes = counted_bytes(report.nbytes, report.layout.modality, self._budgets.queued)
            image = Prepared(
                job.key,
                report.layout,
                pixels,
                nbytes,
                report.tiles,
                report.tile_costs,
                report.whole_bytes,
                job.subject.is_kept,
            )
            if image.is_kept:
                self.store.pixels.put(job.key, image, entry_bytes(report.layout, report.nbytes))
            results.append(image)
        self.preparing.packer.limits = BatchLimits((), self.meter.files_per_call)
        return results

    async def _forecast_clip(
        self, batch: Batch[ActorHandle], jobs: list[Job[KeyedFile]]
    ) -> list[Forecast | RaypoolError]:
        """Forecast one clip, without retries. Skip it while an item is suspected of a crash."""
        (clip,), deaths = (job.subject for job in jobs), self.preparing.deaths
        if deaths and any(key in deaths for key in (clip.key, *self.preparing.in_flight)):
            return [Forecast()]
        forecast = batch.worker.forecast.remote(replace(clip, file=None), clip.file)
        try:
            return [await call(forecast, "preprocessor")]
        except DiedError:
            deaths.put(clip.key, deaths.use(clip.key) or 0, 1)  # so it is not forecast again
            return [LostError("a preprocessor died during a forecast")]

    async def _encode_batch(
        self, batch: Batch[ActorHandle], jobs: list[Job[Piece]]
    ) -> list[Encoded | RaypoolError]:
        is_large, tower = self.encoding.packer.limits.is_too_large(batch.cost), self.store.tower
        encode = self._encode_in_engine if is_large else self._encode_in_encoder
        report, refs = await encode(batch, jobs)
        images = [job.subject.image for job in jobs]
        if tower != self.store.tower:
            raise StaleError("the tower has changed since its batch began")
        results: list[Encoded | RaypoolError] = []
        for job, image, rows, outcome in zip(jobs, images, refs, report.outcomes, strict=True):
            if isinstance(outcome, RaypoolError):
                self.store.pixels.discard(image.key)
                results.append(outcome)
            else:
                layout = Layout(job.cost) if image.tiles else image.layout
                results.append(piece := Encoded(job.key, layout, (rows,), tower=tower))
                if image.is_kept:
                    self.store.rows.put(piece, outcome, is_tile=bool(image.tiles))
        return results

    async def _encode_in_encoder(self, batch: Batch[ActorHandle], jobs: list[Job[Piece]]) -> _Made:
        packer, began_s = self.encoding.packer, time.monotonic()
        was_idle = packer.outstanding_cost(batch.worker) == batch.cost
        report, refs = await self._call_encode(batch.worker, batch.bucket, jobs)
        self.meter.count("images_encoded", sum(job.subject.is_first for job in jobs))
        self.meter.encoded(batch, packer.limits, report.seconds, (job.queued_at for job in jobs))
        if was_idle:
            self.meter.trips.add(time.monotonic() - began_s - report.seconds, batch.cost)
        return report, refs

    async def _encode_in_engine(self, batch: Batch[ActorHandle], jobs: list[Job[Piece]]) -> _Made:
        """Encode a batch of one item that is too large for an encoder."""
        (job,) = jobs
        try:
            made = await self._call_encode(self.engines.next_in_turn(), None, jobs)
        except DiedError:  # for which the queue would blame the batch's encoder
            self.encoding.note_death(job.key)
            raise LostError("the engine that encoded it has died") from None
        self.meter.encoded_in_engine(job.subject.is_first)
        self.meter.count("batches")  # which shows that the queue has not stalled
        return made

    async def _call_encode(
        self, worker: ActorHandle, bucket: int | None, jobs: list[Job[Piece]]
    ) -> _Made:
        images, tiles = [job.subject.image for job in jobs], [job.subject.index for job in jobs]
        reported, *refs = worker.encode.options(num_returns=1 + len(jobs)).remote(
            self.store.tower, [job.cost for job in jobs], bucket, tiles, *(i.pixels for i in images)
        )
        try:
            return await call(reported, "encoder"), refs
        except StaleError:  # for which the pixels are not at fault
            raise
        except LostError as error:
            pixels = {image.key: image.pixels.hex() for image in images}
            lost = {key: id for key, id in pixels.items() if id == error.object_id}
            self.store.forget(lost or pixels)
            raise
