"""The one authority on what is cached, what is in flight and what is admitted.

It makes every preprocessor and encoder call, so it owns their results, and the cache outlives any
of them. It handles keys, costs and refs, and never opens a tensor.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ray import ObjectRef
from ray.actor import ActorHandle

from raypool.config import Config
from raypool.core.admission import Load, refusal
from raypool.core.cache import RowsCache
from raypool.core.events import Events
from raypool.core.ladder import Ladder
from raypool.core.ledger import Ledger, entry_bytes
from raypool.core.packing import Batch, Packer
from raypool.errors import RaypoolError
from raypool.router.meter import Meter
from raypool.router.work_queue import Job, WorkQueue, resolved
from raypool.rpc.actor import call
from raypool.rpc.bundles import TakesBundles
from raypool.types import BatchReport, Encoded, File, FileReport, Key, Layout, Prepared, Source

_Sent: TypeAlias = "ObjectRef | File"
"""A file in the object store, or a small one itself."""
_ORIGINS_BYTES = 64 << 20
_ONE_AT_A_TIME = Ladder((), max_cost=1)


@dataclass(frozen=True)
class RouterReport:
    events: Events
    load: Load
    served_cost: int
    """Since the last report."""


@dataclass(frozen=True)
class _Piece:
    """What a tower encodes: an image, or one of its tiles."""

    image: Prepared
    index: int
    is_first: bool
    """Of those that the image's request found missing."""


class Router(TakesBundles):
    async def start(
        self,
        config: Config,
        ladder: Ladder,
        preprocessors: Sequence[ActorHandle],
        encoders: Sequence[ActorHandle],
    ) -> None:
        self._config, tries = config, config.recovery.max_tries
        self._rows = RowsCache(config.cache.max_size)
        self._pixels = Ledger[Prepared](config.cache.max_pixels_size)
        self._origins = Ledger[tuple[Key, Layout]](_ORIGINS_BYTES)
        packer = Packer(ladder, encoders, config.router.max_wait_ms / 1000)
        self._encoding = WorkQueue[_Piece, Encoded]("encoder", packer, self._encode_batch, tries)
        self._preparing = WorkQueue[_Sent, Prepared](
            "preprocessor", Packer(_ONE_AT_A_TIME, preprocessors), self._prepare_files, tries
        )
        # A burst waits as files, which are a small fraction of their pixels.
        self._preparing.is_held = lambda: packer.backlogged
        self._encoding.on_progress = self._preparing.dispatch
        self._meter = Meter()

    # For requests

    async def lookup(
        self, keys: Sequence[Key], pixels: bool = False
    ) -> list[Encoded | Prepared | None] | RaypoolError:
        """What is known of each key. A hit takes this one call, and its file stays put.

        For a caller that needs `pixels`, rows do not count.
        """
        known = [self._known(key, pixels) for key in keys]
        # This look is early and cheap. The one that counts comes with the claim.
        is_new = any(
            k is None and key not in self._preparing.in_flight
            for key, k in zip(keys, known, strict=True)
        )
        if is_new and (refused := self._refusal()):
            return refused
        self._meter.count("hit", sum(isinstance(image, Encoded) for image in known))
        return known

    async def prepare(
        self, files: Mapping[Key, tuple[_Sent, int]], pixels: bool = False
    ) -> list[Encoded | Prepared | RaypoolError] | RaypoolError:
        """Each file comes with its size. They are admitted together or not at all."""
        known = {key: self._known(key, pixels) for key in files}
        new = [key for key in files if not known[key] and key not in self._preparing.in_flight]
        if new and (refused := self._refusal()):
            return refused
        self._meter.count("hit", sum(isinstance(image, Encoded) for image in known.values()))
        turn = self._preparing.packer.take_turn(len(files))
        waiters: list[Any] = [
            resolved(known[key]) if known[key] else self._preparing.submit(key, file, 1, size, turn)
            for key, (file, size) in files.items()
        ]
        self._preparing.dispatch()
        return await asyncio.gather(*waiters)

    async def encode(
        self, images: Sequence[Prepared]
    ) -> list[tuple[Encoded | RaypoolError, Source]] | RaypoolError:
        """Queue all of a request's images at once, and wait for their rows."""
        # Most were admitted as files. The slack is for those, and the bound for cached pixels.
        if "miss" in map(self._source, images) and (refused := self._refusal(slack=2)):
            return refused
        turn = self._encoding.packer.take_turn(sum(len(image.tiles) or 1 for image in images))
        sources, waiters = zip(*(self._queue(image, turn) for image in images), strict=True)
        self._encoding.dispatch()
        results = map(self._assemble, images, await asyncio.gather(*waiters))
        return list(zip(results, sources, strict=True))

    async def forget(self, refs: Mapping[Key, str]) -> None:
        """Drop the entries that still hold these objects, which were lost."""
        for key, lost in refs.items():
            if (encoded := self._rows.ledger.peek(key)) and encoded.rows[0].hex() == lost:
                self._rows.ledger.discard(key)
            if (prepared := self._pixels.peek(key)) and prepared.pixels.hex() == lost:
                self._pixels.discard(key)

    async def remember_rendered(self, origins: Mapping[Key, tuple[Key, Layout]]) -> None:
        """Note which image these tensors were rendered from. Sent back, they are that image."""
        for tensors, (key, layout) in origins.items():
            self._origins.put(tensors, (key, layout), entry_bytes(layout))

    async def origin(self, tensors: Key) -> tuple[Key, Layout] | None:
        return self._origins.use(tensors)

    async def reset_cache(self) -> int:
        """Returns how many images had rows. Work in flight goes on, and is cached."""
        entries = len(self._rows.ledger)
        for ledger in (
            self._rows.ledger,
            self._pixels,
            self._preparing.deaths,
            self._encoding.deaths,
        ):
            ledger.clear()
        return entries

    # For the supervisor

    async def warm(self, files: list[Any], width: int) -> int:
        """Fill the cache from the output of `raypool embed`. Returns how many images it holds."""
        stream = self._preparing.packer.workers[0].stored.remote(files, width)
        async for header in stream:
            key, layout, size = await call(header, "preprocessor")
            self._rows.put(Encoded(key, layout, (await anext(stream),)), size)
        return len(self._rows.ledger)

    async def set_workers(
        self, preprocessors: Sequence[ActorHandle], encoders: Sequence[ActorHandle]
    ) -> None:
        """One that is left out finishes what it has, and gets no more."""
        for queue, workers in ((self._encoding, encoders), (self._preparing, preprocessors)):
            queue.packer.workers = [*workers]
            queue.dispatch()

    async def is_using(self, encoder: ActorHandle) -> bool:
        packer = self._encoding.packer
        return encoder in packer.workers or packer.outstanding_cost(encoder) > 0

    async def report(self) -> RouterReport:
        evictions = self._rows.ledger.evictions - self._meter.totals["cache_evictions"]
        self._meter.count("cache_evictions", evictions)
        events = self._meter.events.take()
        return RouterReport(events, self._load(), events.counts[("rows_encoded",)])

    async def status(self) -> dict[str, Any]:
        packer, load, totals = self._encoding.packer, self._load(), self._meter.totals
        return {
            "images_encoded": totals["images_encoded"],
            "cache": {
                "hits": totals["hit"],
                "misses": totals["miss"],
                "joined": totals["joined"],
                "entries": len(self._rows.ledger),
                "bytes": self._rows.ledger.bytes,
                "max_bytes": self._rows.ledger.max_bytes,
                "evictions": self._rows.ledger.evictions,
                "pixels_bytes": self._pixels.bytes,
            },
            "batches": totals["batches"],
            "rows_encoded": totals["rows_encoded"],
            "preparing": len(self._preparing.in_flight),
            "encoding": len(self._encoding.in_flight),
            "waiters": self._preparing.in_flight.waiters + self._encoding.in_flight.waiters,
            "queued_cost": packer.waiting_cost,
            "admitted_cost": round(load.cost),
            "admitted_bytes": load.nbytes,
            "rows_per_encoder_s": load.rate,
            "rungs": list(packer.ladder.rungs),
            "max_batch_cost": packer.ladder.max_cost,
        }

    def _known(self, key: Key, pixels: bool) -> Encoded | Prepared | None:
        rows, job = None if pixels else self._rows.use(key), self._encoding.in_flight.get(key)
        return rows or self._pixels.use(key) or (job.subject.image if job else None)

    def _is_new(self, key: Key) -> bool:
        return key not in self._rows.ledger and key not in self._encoding.in_flight

    def _source(self, image: Prepared) -> Source:
        keys = self._pieces(image)
        if any(map(self._is_new, keys)):
            return "miss"
        return "hit" if all(key in self._rows.ledger for key in keys) else "joined"

    def _pieces(self, image: Prepared) -> tuple[Key, ...]:
        """Its own key will do if it is cached, as a preloaded image is without any tiles."""
        return image.tiles if image.tiles and image.key not in self._rows.ledger else (image.key,)

    def _queue(self, image: Prepared, turn: int) -> tuple[Source, Any]:
        """Queue what the cache lacks of an image. Returns a future of all its pieces."""
        self._meter.count(source := self._source(image))
        keys, waiters = self._pieces(image), []
        first = next((index for index, key in enumerate(keys) if self._is_new(key)), None)
        share = image.layout.cost // len(keys), image.nbytes // len(keys)
        for index, key in enumerate(keys):
            piece, cached = _Piece(image, index, index == first), self._rows.use(key)
            waiters.append(
                resolved(cached) if cached else self._encoding.submit(key, piece, *share, turn)
            )
        return source, asyncio.gather(*waiters)

    def _assemble(self, image: Prepared, pieces: list[Any]) -> Encoded | RaypoolError:
        failure = next((piece for piece in pieces if isinstance(piece, RaypoolError)), None)
        if failure or len(pieces) == 1:
            return failure or pieces[0]
        whole = Encoded(image.key, image.layout, tuple(p.rows[0] for p in pieces), image.tiles)
        self._rows.put_tiled(whole)
        return whole

    def _load(self) -> Load:
        """A file's cost is not known yet, so it counts as a recent image's."""
        files, images = self._preparing, self._encoding
        cost = images.cost + files.cost * (self._meter.image_cost.value or 1)
        nbytes, count = files.nbytes + images.nbytes, len(files.in_flight) + len(images.in_flight)
        return Load(cost, nbytes, len(images.packer.workers), self._meter.rate.value, count)

    def _refusal(self, slack: float = 1) -> RaypoolError | None:
        return refusal(self._load(), self._config, slack)

    async def _prepare_files(
        self, batch: Batch[ActorHandle], jobs: list[Job[_Sent]]
    ) -> list[Prepared | RaypoolError]:
        prepare = batch.worker.prepare.options(num_returns=1 + len(jobs))
        reported, *refs = prepare.remote(*(job.subject for job in jobs))
        reports: list[FileReport | RaypoolError] = await call(reported, "preprocessor")
        results: list[Prepared | RaypoolError] = []
        for job, pixels, report in zip(jobs, refs, reports, strict=True):
            if isinstance(report, RaypoolError):
                results.append(report)
                continue
            self._meter.prepared(report)
            image = Prepared(job.key, report.layout, pixels, report.nbytes, report.tiles)
            self._pixels.put(job.key, image, entry_bytes(report.layout, report.nbytes))
            results.append(image)
        self._preparing.packer.ladder = Ladder((), self._meter.files_per_call)
        return results

    async def _encode_batch(
        self, batch: Batch[ActorHandle], jobs: list[Job[_Piece]]
    ) -> list[Encoded | RaypoolError]:
        encode = batch.worker.encode.options(num_returns=1 + len(jobs))
        images, tiles = [job.subject.image for job in jobs], [job.subject.index for job in jobs]
        costs = [job.cost for job in jobs]
        reported, *refs = encode.remote(costs, batch.rung, tiles, *(i.pixels for i in images))
        try:
            report: BatchReport = await call(reported, "encoder")
        except RaypoolError:  # perhaps because some of the pixels were lost
            await self.forget({image.key: image.pixels.hex() for image in images})
            raise
        ladder = self._encoding.packer.ladder
        self._meter.encoded(batch, ladder, report.seconds, (job.queued_at for job in jobs))
        self._meter.count("images_encoded", sum(job.subject.is_first for job in jobs))
        results: list[Encoded | RaypoolError] = []
        for job, image, rows, outcome in zip(jobs, images, refs, report.outcomes, strict=True):
            if isinstance(outcome, RaypoolError):
                self._pixels.discard(image.key)
                results.append(outcome)
            else:
                layout = Layout(job.cost) if image.tiles else image.layout
                results.append(piece := Encoded(job.key, layout, (rows,)))
                self._rows.put(piece, outcome, is_tile=bool(image.tiles))
        return results
