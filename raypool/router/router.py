"""The one authority on what is cached, what is in flight and what is admitted.

It makes every preprocessor and encoder call, so it owns their results, and the cache outlives any
of them. It handles keys, costs and refs, and never opens a tensor.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import ObjectRef
from ray.actor import ActorHandle

from raypool.config import Config
from raypool.core.admission import Load, refusal
from raypool.core.events import Events
from raypool.core.ladder import Ladder
from raypool.core.ledger import entry_bytes
from raypool.core.packing import Batch, Packer
from raypool.errors import BadRequestError, RaypoolError
from raypool.router.meter import Meter
from raypool.router.store import Store
from raypool.router.work_queue import Job, WorkQueue, resolved
from raypool.rpc.actor import call, fetch
from raypool.types import (
    BatchReport,
    Encoded,
    FileReport,
    Key,
    Keyed,
    Layout,
    Prepared,
    Source,
)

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


class Router:
    def __init__(
        self,
        config: Config,
        store: Store,
        ladder: Ladder,
        preprocessors: Sequence[ActorHandle],
        encoders: Sequence[ActorHandle],
    ) -> None:
        self._config, self.store, tries = config, store, config.recovery.max_tries
        packer = Packer(ladder, encoders, config.router.max_wait_ms / 1000)
        self._encoding = WorkQueue[_Piece, Encoded]("encoder", packer, self._encode_batch, tries)
        self._preparing = WorkQueue[Keyed, Prepared](
            "preprocessor", Packer(_ONE_AT_A_TIME, preprocessors), self._prepare_files, tries
        )
        # A burst waits as files, which are a small fraction of their pixels.
        self._preparing.is_held = lambda: packer.backlogged
        self._encoding.on_progress = self._preparing.dispatch
        self._meter = Meter()

    # For requests

    async def lookup(
        self, keys: Sequence[Key], pixels: bool = False
    ) -> list[Encoded | Prepared | None]:
        """What is known of each key. If any is new and the pool is full, it refuses them all.

        For a caller that needs `pixels`, rows do not count.
        """
        known = [self._known(key, pixels) for key in keys]
        unknown = (key for key, entry in zip(keys, known, strict=True) if entry is None)
        if any(key not in self._preparing.in_flight for key in unknown):
            self._admit()
        self._meter.count("hit", sum(isinstance(entry, Encoded) for entry in known))
        return known

    async def prepare(
        self, images: Sequence[Keyed], pixels: bool = False
    ) -> list[Encoded | Prepared | RaypoolError]:
        """Have the files decoded and processed. They are admitted together or not at all."""
        known = await self.lookup([image.key for image in images], pixels)
        turn = self._preparing.packer.take_turn(len(images))
        waiters: list[Any] = [
            resolved(entry) if entry else self._preparing.submit(i.key, i, 1, i.nbytes, turn)
            for i, entry in zip(images, known, strict=True)
        ]
        self._preparing.dispatch()
        return await asyncio.gather(*waiters)

    async def encode(
        self, images: Sequence[Prepared]
    ) -> list[tuple[Encoded | RaypoolError, Source]]:
        """Queue all of a request's images at once, and wait for their rows."""
        # Most were admitted as files. The slack is for those, and the bound for cached pixels.
        if "miss" in map(self._source, images):
            self._admit(slack=2)
        turn = self._encoding.packer.take_turn(sum(len(image.tiles) or 1 for image in images))
        sources, waiters = zip(*(self._queue(image, turn) for image in images), strict=True)
        self._encoding.dispatch()
        results = map(self._assemble, images, await asyncio.gather(*waiters))
        return list(zip(results, sources, strict=True))

    async def forget(self, lost: Mapping[Key, str]) -> None:
        self.store.forget(lost)

    async def remember_rendered(self, origins: Mapping[Key, tuple[Key, Layout]]) -> None:
        """Note which image these tensors were rendered from. Sent back, they are that image."""
        for tensors, (key, layout) in origins.items():
            self.store.rendered.put(tensors, (key, layout), entry_bytes(layout))

    async def origin(self, tensors: Key) -> tuple[Key, Layout] | None:
        return self.store.rendered.use(tensors)

    async def note_names(self, names: Sequence[tuple[str, Key, int]]) -> set[Key]:
        """Each name comes with its file's key and size. Returns the files to send to `keep`."""
        for name, key, _ in names:
            self.store.named.note(name, key)
        return {key for _, key, nbytes in names if self.store.named.wants(key, nbytes)}

    async def keep(self, images: Sequence[Keyed]) -> None:
        """Keep named files. It copies them, as an object dies with the front end that put it."""
        for image in images:
            if isinstance(image.file, ObjectRef):
                own = await asyncio.to_thread(ray.put, await fetch(image.file))
                image = replace(image, file=own)
            self.store.named.keep(image)

    async def find_named(self, names: Sequence[str]) -> list[Keyed | BadRequestError]:
        return [*map(self.store.named.find, names)]

    async def reset_cache(self) -> int:
        """Returns how many images had rows. Work in flight goes on, and is cached."""
        entries = len(self.store.rows.ledger)
        self.store.clear()
        self._preparing.deaths.clear()
        self._encoding.deaths.clear()
        return entries

    # For the supervisor

    async def warm(self, files: list[Any], width: int) -> int:
        """Fill the cache from the output of `raypool embed`. Returns how many images it holds."""
        stream = self._preparing.packer.workers[0].stored.remote(files, width)
        async for header in stream:
            key, layout, size = await call(header, "preprocessor")
            self.store.rows.put(Encoded(key, layout, (await anext(stream),)), size)
        return len(self.store.rows.ledger)

    def set_workers(
        self, preprocessors: Sequence[ActorHandle], encoders: Sequence[ActorHandle]
    ) -> None:
        """One that is left out finishes what it has, and gets no more."""
        for queue, workers in ((self._encoding, encoders), (self._preparing, preprocessors)):
            queue.packer.workers = [*workers]
            queue.dispatch()

    def is_using(self, encoder: ActorHandle) -> bool:
        packer = self._encoding.packer
        return encoder in packer.workers or packer.outstanding_cost(encoder) > 0

    def report(self) -> RouterReport:
        evictions = self.store.rows.ledger.evictions - self._meter.totals["cache_evictions"]
        self._meter.count("cache_evictions", evictions)
        events = self._meter.events.take()
        return RouterReport(events, self._load(), events.counts[("rows_encoded",)])

    def status(self) -> dict[str, Any]:
        packer, load, totals = self._encoding.packer, self._load(), self._meter.totals
        return {
            "images_encoded": totals["images_encoded"],
            "cache": {
                "hits": totals["hit"],
                "misses": totals["miss"],
                "joined": totals["joined"],
                **self.store.status(),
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
        rows, job = None if pixels else self.store.rows.use(key), self._encoding.in_flight.get(key)
        return rows or self.store.pixels.use(key) or (job.subject.image if job else None)

    def _is_new(self, key: Key) -> bool:
        return key not in self.store.rows.ledger and key not in self._encoding.in_flight

    def _source(self, image: Prepared) -> Source:
        keys = self._pieces(image)
        if any(map(self._is_new, keys)):
            return "miss"
        return "hit" if all(key in self.store.rows.ledger for key in keys) else "joined"

    def _pieces(self, image: Prepared) -> tuple[Key, ...]:
        """Its own key will do if it is cached, as a preloaded image is without any tiles."""
        return (
            image.tiles if image.tiles and image.key not in self.store.rows.ledger else (image.key,)
        )

    def _queue(self, image: Prepared, turn: int) -> tuple[Source, Any]:
        """Queue what the cache lacks of an image. Returns a future of all its pieces."""
        self._meter.count(source := self._source(image))
        keys, waiters = self._pieces(image), []
        first = next((index for index, key in enumerate(keys) if self._is_new(key)), None)
        share = image.layout.cost // len(keys), image.nbytes // len(keys)
        for index, key in enumerate(keys):
            piece, cached = _Piece(image, index, index == first), self.store.rows.use(key)
            waiters.append(
                resolved(cached) if cached else self._encoding.submit(key, piece, *share, turn)
            )
        return source, asyncio.gather(*waiters)

    def _assemble(self, image: Prepared, pieces: list[Any]) -> Encoded | RaypoolError:
        failure = next((piece for piece in pieces if isinstance(piece, RaypoolError)), None)
        if failure or len(pieces) == 1:
            return failure or pieces[0]
        whole = Encoded(image.key, image.layout, tuple(p.rows[0] for p in pieces), image.tiles)
        self.store.rows.put_tiled(whole)
        return whole

    def _load(self) -> Load:
        """A file's cost is not known yet, so it counts as a recent image's."""
        files, images = self._preparing, self._encoding
        cost = images.cost + files.cost * (self._meter.image_cost.value or 1)
        nbytes, count = files.nbytes + images.nbytes, len(files.in_flight) + len(images.in_flight)
        return Load(cost, nbytes, len(images.packer.workers), self._meter.rate.value, count)

    def _admit(self, slack: float = 1) -> None:
        if refused := refusal(self._load(), self._config, slack):
            raise refused

    async def _prepare_files(
        self, batch: Batch[ActorHandle], jobs: list[Job[Keyed]]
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
            self._meter.prepared(report)
            image = Prepared(job.key, report.layout, pixels, report.nbytes, report.tiles)
            self.store.pixels.put(job.key, image, entry_bytes(report.layout, report.nbytes))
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
            self.store.forget({image.key: image.pixels.hex() for image in images})
            raise
        ladder = self._encoding.packer.ladder
        self._meter.encoded(batch, ladder, report.seconds, (job.queued_at for job in jobs))
        self._meter.count("images_encoded", sum(job.subject.is_first for job in jobs))
        results: list[Encoded | RaypoolError] = []
        for job, image, rows, outcome in zip(jobs, images, refs, report.outcomes, strict=True):
            if isinstance(outcome, RaypoolError):
                self.store.pixels.discard(image.key)
                results.append(outcome)
            else:
                layout = Layout(job.cost) if image.tiles else image.layout
                results.append(piece := Encoded(job.key, layout, (rows,)))
                self.store.rows.put(piece, outcome, is_tile=bool(image.tiles))
        return results
