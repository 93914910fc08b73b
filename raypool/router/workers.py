"""The router's queues, and the calls that take their work to preprocessors and encoders."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from ray.actor import ActorHandle

from raypool.config import Config
from raypool.errors import DiedError, LostError, RaypoolError, StaleError
from raypool.protocol.encoder import BatchLimits, BatchReport, FileReport
from raypool.protocol.media import Encoded, Forecast, KeyedFile, Layout, Prepared, entry_bytes
from raypool.router.meter import Meter
from raypool.router.policy.admission import counted_bytes
from raypool.router.policy.budgets import Budgets
from raypool.router.policy.packing import Batch, Packer
from raypool.router.store import Store
from raypool.router.work_queue import Job, WorkQueue
from raypool.runtime.calls import call

_ONE_AT_A_TIME = BatchLimits((), max_cost=1)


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
    ) -> None:
        self._budgets, tries = budgets, config.recovery.max_tries
        self.engines: list[ActorHandle] = []
        """The engines that may take an item which is too large for an encoder."""
        self._engine_turns = count()
        self.store, self.meter = Store(budgets), Meter()
        packer = Packer(limits, encoders, config.router.max_wait_ms / 1000)
        self.encoding = WorkQueue[Piece, Encoded]("encoder", packer, self._encode_batch, tries)
        self.preparing = WorkQueue[KeyedFile, Prepared](
            "preprocessor", Packer(_ONE_AT_A_TIME, preprocessors), self._prepare_files, tries
        )
        self.forecasting = WorkQueue[KeyedFile, Forecast](
            "preprocessor", Packer(_ONE_AT_A_TIME, preprocessors), self._forecast_clip, tries
        )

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
            )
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
        is_in_engine = self.encoding.packer.limits.is_too_large(batch.cost)
        worker = self._next_engine() if is_in_engine else batch.worker
        encode = worker.encode.options(num_returns=1 + len(jobs))
        images, tiles = [job.subject.image for job in jobs], [job.subject.index for job in jobs]
        costs, tower = [job.cost for job in jobs], self.store.tower
        began_s = time.monotonic()
        was_idle = self.encoding.packer.outstanding_cost(batch.worker) == batch.cost
        reported, *refs = encode.remote(
            tower, costs, batch.bucket, tiles, *(i.pixels for i in images)
        )
        try:
            report: BatchReport = await call(reported, "encoder")
        except StaleError:
            raise
        except DiedError:
            if not is_in_engine:
                raise
            # The queue would blame the batch's encoder, which has had no part in this.
            self.engines = [each for each in self.engines if each != worker]
            deaths = self.encoding.deaths
            deaths.put(jobs[0].key, (deaths.use(jobs[0].key) or 0) + 1, 1)
            raise LostError("the engine that encoded it has died") from None
        except LostError as error:
            pixels = {image.key: image.pixels.hex() for image in images}
            self.store.forget(
                {k: id for k, id in pixels.items() if id == error.object_id} or pixels
            )
            raise
        images_encoded = sum(job.subject.is_first for job in jobs)
        if is_in_engine:
            self.meter.encoded_in_engine(images_encoded)
            self.meter.count("batches")  # which shows that the queue has not stalled
        else:
            self.meter.count("images_encoded", images_encoded)
            limits = self.encoding.packer.limits
            self.meter.encoded(batch, limits, report.seconds, (job.queued_at for job in jobs))
            if was_idle:
                self.meter.trip_s.add(time.monotonic() - began_s - report.seconds, batch.cost)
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
                self.store.rows.put(piece, outcome, is_tile=bool(image.tiles))
        return results

    def _next_engine(self) -> ActorHandle:
        """Engines take turns, so that a second try passes one that is asleep."""
        if not self.engines:
            raise LostError("the item is too large for an encoder, and no engine is serving")
        return self.engines[next(self._engine_turns) % len(self.engines)]
