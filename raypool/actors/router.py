"""The one authority on what is cached, what is in flight and what is admitted.

It makes every preprocessor and encoder call, so it owns their results, and the cache outlives any
of them. It handles keys, costs and refs, and never opens a tensor.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from ray import ObjectRef
from ray.actor import ActorHandle

from raypool.actors.base import Actor, call
from raypool.actors.stage import Job, Stage, resolved
from raypool.config import Config
from raypool.core.admission import Load, Ratio, refusal
from raypool.core.events import Events
from raypool.core.ladder import Ladder
from raypool.core.ledger import Ledger, entry_bytes
from raypool.core.packing import Batch, Packer
from raypool.errors import RaypoolError
from raypool.types import BatchReport, Encoded, Key, Layout, Prepared, Source

_ORIGINS_BYTES = 64 << 20
_ONE_AT_A_TIME = Ladder((), max_cost=1)
_COUNTERS = {"hit": "cache_hits", "miss": "cache_misses", "joined": "cache_joins"}


@dataclass(frozen=True)
class RouterReport:
    events: Events
    load: Load
    served_cost: int
    """Since the last report."""


class Router(Actor):
    async def start(
        self,
        config: Config,
        ladder: Ladder,
        preprocessors: Sequence[ActorHandle],
        encoders: Sequence[ActorHandle],
    ) -> None:
        self._config, tries = config, config.recovery.max_tries
        self._rows = Ledger[Encoded](config.cache.max_size)
        self._pixels = Ledger[Prepared](config.cache.max_pixels_size)
        self._origins = Ledger[tuple[Key, Layout]](_ORIGINS_BYTES)
        packer = Packer(ladder, encoders, config.router.max_wait_ms / 1000)
        self._encoding = Stage[Prepared, Encoded]("encoder", packer, self._encode_batch, tries)
        self._preparing = Stage[ObjectRef, Prepared](
            "preprocessor", Packer(_ONE_AT_A_TIME, preprocessors), self._prepare_file, tries
        )
        # A burst waits as files, which are a small fraction of their pixels.
        self._preparing.is_held = lambda: packer.backlogged
        self._encoding.on_progress = self._preparing.dispatch
        self._rate, self._image_cost = Ratio(), Ratio()
        self._counts, self._events, self._served_cost = Counter[str](), Events(), 0

    # For requests

    async def lookup(
        self, keys: Sequence[Key], pixels: bool = False
    ) -> list[Encoded | Prepared | None] | RaypoolError:
        """What is known of each key. A hit takes this one call, and its file never travels.

        For a caller that needs `pixels`, rows do not count.
        """
        known = [self._known(key, pixels) for key in keys]
        # This look is early and cheap. The one that counts comes with the claim.
        is_new = any(
            k is None and key not in self._preparing.flights
            for key, k in zip(keys, known, strict=True)
        )
        if is_new and (refused := self._refusal()):
            return refused
        self._count("hit", sum(isinstance(image, Encoded) for image in known))
        return known

    async def prepare(
        self, files: Mapping[Key, tuple[ObjectRef, int]], pixels: bool = False
    ) -> list[Encoded | Prepared | RaypoolError] | RaypoolError:
        """Each file is a ref and its size. They are admitted together or not at all."""
        known = {key: self._known(key, pixels) for key in files}
        new = [key for key in files if not known[key] and key not in self._preparing.flights]
        if new and (refused := self._refusal()):
            return refused
        self._count("hit", sum(isinstance(image, Encoded) for image in known.values()))
        waiters: list[Any] = [
            resolved(known[key]) if known[key] else self._preparing.submit(key, ref, 1, size, rank)
            for rank, (key, (ref, size)) in enumerate(files.items())
        ]
        self._preparing.dispatch()
        return await asyncio.gather(*waiters)

    async def encode(
        self, images: Sequence[Prepared]
    ) -> list[tuple[Encoded | RaypoolError, Source]] | RaypoolError:
        """Queue all of a request's images at once, and wait for their rows."""
        sources = [self._source(image.key) for image in images]
        # Most were admitted as files. The slack is for those, and the bound for cached pixels.
        if "miss" in sources and (refused := self._refusal(slack=2)):
            return refused
        waiters: list[Any] = []
        ranks = count()
        for image, source in zip(images, sources, strict=True):
            self._count(source)
            job = image.key, image, image.layout.cost, image.nbytes
            cached = self._rows.use(image.key)
            waiters.append(resolved(cached) if cached else self._encoding.submit(*job, next(ranks)))
        self._encoding.dispatch()
        return list(zip(await asyncio.gather(*waiters), sources, strict=True))

    async def forget(self, refs: Mapping[Key, str]) -> None:
        """Drop the entries that still hold these objects, which were lost."""
        for key, lost in refs.items():
            if (encoded := self._rows.peek(key)) and encoded.rows.hex() == lost:
                self._rows.discard(key)
            if (prepared := self._pixels.peek(key)) and prepared.pixels.hex() == lost:
                self._pixels.discard(key)

    async def vouch(self, origins: Mapping[Key, tuple[Key, Layout]]) -> None:
        """Note which image these tensors were rendered from. Sent back, they are that image."""
        for tensors, (key, layout) in origins.items():
            self._origins.put(tensors, (key, layout), entry_bytes(layout))

    async def origin(self, tensors: Key) -> tuple[Key, Layout] | None:
        return self._origins.use(tensors)

    async def reset_cache(self) -> int:
        """Returns how many images had rows. Work in flight goes on, and is cached."""
        entries = len(self._rows)
        for ledger in (self._rows, self._pixels, self._preparing.deadly, self._encoding.deadly):
            ledger.clear()
        return entries

    # For the supervisor

    async def warm(self, files: list[Any], width: int) -> int:
        """Fill the cache from the output of `raypool embed`. Returns how many images it holds."""
        stream = self._preparing.packer.workers[0].stored.remote(files, width)
        async for header in stream:
            key, layout, size = await call(header, "preprocessor")
            self._keep(Encoded(key, layout, await anext(stream)), size)
        return len(self._rows)

    async def set_workers(
        self, preprocessors: Sequence[ActorHandle], encoders: Sequence[ActorHandle]
    ) -> None:
        """One that is left out finishes what it has, and gets no more."""
        for stage, workers in ((self._encoding, encoders), (self._preparing, preprocessors)):
            stage.packer.workers = [*workers]
            stage.dispatch()

    async def is_using(self, encoder: ActorHandle) -> bool:
        packer = self._encoding.packer
        return encoder in packer.workers or packer.outstanding_cost(encoder) > 0

    async def report(self) -> RouterReport:
        served, self._served_cost = self._served_cost, 0
        return RouterReport(self._events.take(), self._load(), served)

    async def status(self) -> dict[str, Any]:
        packer, load = self._encoding.packer, self._load()
        return {
            "images_encoded": self._counts["images_encoded"],
            "cache": {
                "hits": self._counts["hit"],
                "misses": self._counts["miss"],
                "joined": self._counts["joined"],
                "entries": len(self._rows),
                "bytes": self._rows.bytes,
                "max_bytes": self._rows.max_bytes,
                "evictions": self._rows.evictions,
                "pixels_bytes": self._pixels.bytes,
            },
            "batches": self._counts["batches"],
            "preparing": len(self._preparing.flights),
            "encoding": len(self._encoding.flights),
            "waiters": self._preparing.flights.waiters + self._encoding.flights.waiters,
            "queued_cost": packer.waiting_cost,
            "admitted_cost": round(load.cost),
            "admitted_bytes": load.nbytes,
            "rows_per_encoder_s": load.rate,
            "rungs": list(packer.ladder.rungs),
            "max_batch_cost": packer.ladder.max_cost,
        }

    def _known(self, key: Key, pixels: bool) -> Encoded | Prepared | None:
        rows, job = None if pixels else self._rows.use(key), self._encoding.flights.get(key)
        return rows or self._pixels.use(key) or (job.subject if job else None)

    def _source(self, key: Key) -> Source:
        return "hit" if key in self._rows else "joined" if key in self._encoding.flights else "miss"

    def _load(self) -> Load:
        """A file's cost is not known yet, so it counts as a recent image's."""
        files, images = self._preparing, self._encoding
        cost = images.cost + files.cost * (self._image_cost.value or 1)
        return Load(
            cost, files.nbytes + images.nbytes, len(images.packer.workers), self._rate.value
        )

    def _refusal(self, slack: float = 1) -> RaypoolError | None:
        return refusal(self._load(), self._config, slack)

    def _count(self, what: str, by: int = 1) -> None:
        self._counts[what] += by
        self._events.count(_COUNTERS.get(what, what), by=by)

    def _keep(self, image: Encoded, size: int) -> None:
        before = self._rows.evictions
        self._rows.put(image.key, image, entry_bytes(image.layout, size))
        self._count("cache_evictions", self._rows.evictions - before)

    async def _prepare_file(
        self, batch: Batch[ActorHandle], jobs: list[Job[ObjectRef]]
    ) -> list[Prepared]:
        (job,) = jobs
        report, pixels = batch.worker.prepare.options(num_returns=2).remote(job.subject)
        layout, size, seconds = await call(report, "preprocessor")
        self._events.observe(seconds, "stage_seconds", "preprocess")
        self._image_cost.add(layout.cost, 1)
        image = Prepared(job.key, layout, pixels, size)
        self._pixels.put(job.key, image, entry_bytes(layout, size))
        return [image]

    async def _encode_batch(
        self, batch: Batch[ActorHandle], jobs: list[Job[Prepared]]
    ) -> list[Encoded | RaypoolError]:
        encode = batch.worker.encode.options(num_returns=1 + len(jobs))
        costs, pixels = [job.cost for job in jobs], [job.subject.pixels for job in jobs]
        reported, *refs = encode.remote(costs, batch.rung, *pixels)
        try:
            report: BatchReport = await call(reported, "encoder")
        except RaypoolError:  # perhaps because some of the pixels were lost
            await self.forget({job.key: job.subject.pixels.hex() for job in jobs})
            raise
        self._measure(batch, jobs, report.seconds)
        results: list[Encoded | RaypoolError] = []
        for job, rows, outcome in zip(jobs, refs, report.outcomes, strict=True):
            if isinstance(outcome, RaypoolError):
                self._pixels.discard(job.key)
                results.append(outcome)
            else:
                results.append(encoded := Encoded(job.key, job.subject.layout, rows))
                self._keep(encoded, outcome)
        return results

    def _measure(
        self, batch: Batch[ActorHandle], jobs: list[Job[Prepared]], seconds: float
    ) -> None:
        events, began = self._events, time.monotonic() - seconds
        self._rate.add(batch.cost, seconds)
        self._served_cost += batch.cost
        self._count("batches")
        self._count("images_encoded", len(jobs))
        events.count("rows_encoded", by=batch.cost)
        events.count("padding_rows", by=(batch.rung or batch.cost) - batch.cost)
        events.observe(batch.cost / self._encoding.packer.ladder.max_cost, "batch_fill")
        events.observe(seconds, "stage_seconds", "encode")
        for job in jobs:
            events.observe(max(0, began - job.queued_at), "stage_seconds", "queue")
