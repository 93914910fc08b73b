"""The one authority on what is cached, what is in flight and what is admitted.

The router's process makes every preprocessor and encoder call (`workers.py`). So it owns their
results in Ray, and the cache outlives any worker. The router handles keys, costs and refs, and
never opens a tensor.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from raypool.config import Config
from raypool.errors import OverloadedError, RaypoolError, StaleError
from raypool.protocol.engine import Claim, Offer
from raypool.protocol.media import (
    Encoded,
    Forecast,
    Key,
    KeyedFile,
    Modality,
    Need,
    Prepared,
    Purpose,
    Reuse,
    Seen,
)
from raypool.protocol.status import Events, RouterStatus
from raypool.router.backlog import Backlog
from raypool.router.encodings import OLD_TOWER, Encodings
from raypool.router.engine_work import Claimed
from raypool.router.policy.admission import MAX_IMAGES, Load, counted_bytes, refusal
from raypool.router.policy.budgets import Budgets
from raypool.router.policy.packing import BATCHES_PER_WORKER, Turn
from raypool.router.prefetch import Hold, Prefetcher
from raypool.router.side_choice import SideChoice
from raypool.router.work_queue import resolved
from raypool.router.workers import Workers
from raypool.runtime.calls import call

_MIN_FILES_AT_ONCE = 16


@dataclass(frozen=True)
class RouterReport:
    """The router's load and throughput, by which the supervisor scales the encoders."""

    load: Load
    served_cost: int
    """The embedding tokens that were encoded since the last report."""


class Started(NamedTuple):
    """What the router has decided for a request's items."""

    reuses: dict[Key, Reuse]
    claims: dict[Key, Claim]
    """The items that are left to the request's engine."""


class Router:
    """Admits items, queues them for preprocessors and encoders, and serves the cache."""

    def __init__(self, config: Config, budgets: Budgets, workers: Workers) -> None:
        self._config, self._budgets = config, budgets
        self.store, self._meter = workers.store, workers.meter
        self._preparing, self._encoding = workers.preparing, workers.encoding
        self._forecasting = workers.forecasting
        self._engines, self._encodings = workers.engines, Encodings(workers)
        self._prefetcher = Prefetcher(budgets.ahead // budgets.row_bytes, self._encodings.start)
        self._sides = SideChoice(config.router, workers, self._prefetcher)
        self.backlog = Backlog(config, budgets.queued, workers, self._prefetcher)
        self._preparing.is_held = self.backlog.holds_files
        self._reported_cost = 0

    # For requests

    async def lookup(
        self, needs: Mapping[Key, Need], purpose: Purpose
    ) -> list[Seen | Encoded | Prepared | None]:
        """Return what the pool has for each key, or `None` for a key that it lacks.

        If any key would add work and the pool is full, the whole call is refused.
        """
        known = [self._known(key, need) for key, need in needs.items()]
        if purpose == "encode" and any(map(self._adds_work, needs, known)):
            if refused := refusal(self.backlog.admitted(), self._config, self._budgets.queued):
                raise refused
        elif purpose == "describe" and None in known and len(self._preparing.unheld) >= MAX_IMAGES:
            raise OverloadedError(f"{MAX_IMAGES} images wait for a preprocessor; try later")
        return known

    async def prepare(
        self,
        images: Sequence[KeyedFile],
        need: Need,
        purpose: Purpose,
        max_cost: float | None = None,
        priority: int = 0,
    ) -> list[Seen | Encoded | Prepared | RaypoolError]:
        """Have the files decoded and processed. They are admitted together or not at all.

        A prompt's files come with `max_cost`, and enter the queue a few at a time. The results then
        stop at the first file that fails, or that takes the total cost past `max_cost`. So a prompt
        that will be refused neither wastes much work nor fills the queue.

        A request for embeddings alone has no context length to bound it. So it gets the pixels of
        its first files only, as many as the queue has room for. Its other files are prepared again
        when their turn comes.
        """
        known = await self.lookup({image.key: need for image in images}, purpose)
        queue, turn = self._preparing, self._preparing.packer.take_turn(len(images), priority)
        is_urgent = self.backlog.lets_pass(priority)
        unqueued = zip(images, known, strict=True)
        waiters = deque[asyncio.Future[Any]]()

        def queue_next(count: int) -> None:
            for image, earlier in islice(unqueued, count):
                entry = earlier or self._known(image.key, need)
                waiters.append(resolved(entry) if entry else self._submit_file(image, turn))
                if (is_urgent or purpose != "encode") and image.key in queue.in_flight:
                    queue.unheld.add(image.key)
            queue.dispatch()

        if max_cost is None:
            queue_next(len(images))
            async with self.backlog.while_preprocessors_work():
                return await asyncio.gather(*waiters)
        queue_next(max(_MIN_FILES_AT_ONCE, 2 * BATCHES_PER_WORKER * len(queue.packer.workers)))
        results: list[Any] = []
        needs_pixels = purpose != "describe" or need != "layout"
        room = self._budgets.queued if need == "rows" else math.inf
        try:
            while waiters:
                async with self.backlog.while_preprocessors_work():
                    image = await waiters.popleft()
                if isinstance(image, RaypoolError):
                    return [*results, image]
                results.append(
                    image if needs_pixels and room > 0 else Seen(image.key, image.layout)
                )
                room -= image.nbytes if isinstance(image, Prepared) else 0
                if (max_cost := max_cost - image.layout.cost) < 0:
                    break
                queue_next(1)
            return results
        finally:
            for waiter in waiters:
                waiter.cancel()

    async def forecast(self, clip: KeyedFile) -> Forecast | RaypoolError:
        """Tell how large a clip will be, without waiting for `prepare` to decode it."""
        if isinstance(known := self._known(clip.key, "pixels"), Prepared):
            return Forecast(known.layout.cost, known.whole_bytes)
        if clip.file is None:
            known = self._known(clip.key, "layout")
            return Forecast(known.layout.cost if known else 0)
        turn = self._forecasting.packer.take_turn(1)
        forecast = self._forecasting.submit(clip.key, clip, 1, 0, turn, is_long=True)
        self._forecasting.dispatch()
        return await forecast

    async def start(
        self, images: Sequence[Prepared], skips_seen: bool, offer: Offer | None, priority: int
    ) -> AsyncGenerator[Started, None]:
        """Queue a request's items for the encoders, or leave them to the engine of the `offer`.

        This yields once. The embeddings are then kept until `rows` takes them or the stream is
        closed. With `skips_seen`, items that have been encoded before are left out.
        """
        images = [i for i in images if not (skips_seen and i.key in self.store.layouts)]
        turn, reuses = self._encodings.take_turn(images, priority), {}
        holds, claims = list[Hold](), list[Claimed]()
        with ExitStack() as holding:
            holding.callback(self._preparing.dispatch)  # files may have waited for this room
            for image in images:
                reuses[image.key] = reuse = self._reuse(image)
                self._meter.count(reuse)
                if offer and self._sides.goes_to_engine(image, reuse, offer):
                    claiming = self._engines.claiming(image, offer.engine)
                    claims.append(holding.enter_context(claiming))
                else:
                    self._engines.take_back(image.key)
                    self._encodings.promote(image, turn)
                    holds.append(holding.enter_context(self._prefetcher.holding(image, turn)))
            yield Started(reuses, {each.item.key: each.claim for each in claims})
            with ExitStack() as awaiting:
                if offer:
                    cost = sum(hold.image.layout.cost for hold in holds)
                    awaiting.enter_context(self._engines.awaiting(cost, offer.engine))
                for hold in holds:
                    async with self.backlog.while_encoders_work(hold):
                        await hold.is_over.wait()
            for claimed in claims:
                await claimed.is_over.wait()

    async def count_pixels(self, nbytes: int) -> AsyncGenerator[None, None]:
        """Count pixels that wait in an engine for an adapted tower, until the stream is closed."""
        with self._engines.counting(nbytes):
            await asyncio.Event().wait()
            yield

    async def rows(
        self, key: Key, pixels: Prepared | None, is_counted: bool, priority: int
    ) -> tuple[Encoded | RaypoolError, Reuse] | None:
        """Return an item's embeddings for an admitted request, and encode the item if need be.

        `None` means that the pool lacks the item, so the caller must prepare its file again.
        """
        hold = self._prefetcher.holds.get(key)
        if (image := hold.image if hold else self._known(key, "rows") or pixels) is None:
            return None
        assert not isinstance(image, Seen)
        reuse = self._reuse(image) if isinstance(image, Prepared) else "cached"
        self._meter.count(reuse, not is_counted)
        if isinstance(image, Encoded):
            self._meter.count("rows_saved", image.layout.cost * (not is_counted))
            return image, reuse
        rows = (
            self._prefetcher.take(key)
            if hold
            else self._encodings.start(image, self._encodings.take_turn([image], priority))
        )
        async with self.backlog.while_encoders_work():
            made = await rows
        if isinstance(made, Encoded) and made.tower != self.store.tower:
            return StaleError(OLD_TOWER), reuse
        return made, reuse

    async def cached(self, keys: Sequence[Key]) -> dict[Key, Encoded]:
        """Return the embeddings that are cached. Nothing is encoded, and no hit is counted."""
        return {key: rows for key in keys if (rows := self.store.rows.use(key))}

    async def forget(self, lost: Mapping[Key, str]) -> None:
        self.store.forget(lost)

    async def reset_cache(self) -> int:
        """Clear the cache, and return how many items had embeddings in it.

        Work in flight goes on, and its results are cached.
        """
        entries = len(self.store.rows.lru)
        self.store.clear()
        self._engines.note_reset()
        self._preparing.deaths.clear()
        self._encoding.deaths.clear()
        return entries

    # For the supervisor

    async def warm(self, files: list[Any], width: int) -> dict[Key, Modality]:
        """Fill the cache from the output of `raypool embed`. Returns the items that it holds."""
        stream = self._preparing.packer.workers[0].stored.remote(files, width, self._budgets.rows)
        async for header in stream:
            key, layout, size = await call(header, "preprocessor")
            self.store.rows.put(Encoded(key, layout, (await anext(stream),)), size)
            self.store.note_encoded(key, layout)
            self.store.senders.preloaded.add(key)
        return {each.key: each.layout.modality for each in self.store.rows.lru.values()}

    def events(self) -> Events:
        """The events since the last call."""
        evictions = self.store.rows.lru.evictions - self._meter.totals["cache_evictions"]
        self._meter.count("cache_evictions", evictions)
        return self._meter.events.take()

    def report(self) -> RouterReport:
        before, self._reported_cost = self._reported_cost, self._meter.totals["rows_encoded"]
        # The load leaves out the items that wait for an engine, as more encoders would not help.
        return RouterReport(self.backlog.queued(), self._reported_cost - before)

    def status(self) -> RouterStatus:
        packer, load, totals = self._encoding.packer, self.backlog.admitted(), self._meter.totals
        return {
            "images_encoded": totals["images_encoded"],
            "cache": self.store.status(totals),
            "images_encoded_in_engines": totals["images_encoded_in_engines"],
            "images_encoded_twice": totals["images_encoded_twice"],
            "left_to_engines": len(self._engines),
            "batches": totals["batches"],
            "rows_encoded": totals["rows_encoded"],
            "preparing": len(self._preparing.in_flight),
            "encoding": len(self._encoding.in_flight),
            "waiters": self._preparing.waiters + self._encoding.waiters,
            "queued_cost": packer.waiting_cost,
            "ahead_bytes": self._prefetcher.cost * self._budgets.row_bytes,
            "admitted_cost": round(load.cost),
            "admitted_bytes": load.nbytes,
            "rows_per_encoder_s": load.rate,
            "rungs": list(packer.limits.buckets),
            "max_batch_cost": packer.limits.max_cost,
        }

    def _known(self, key: Key, need: Need) -> Seen | Encoded | Prepared | None:
        if need == "layout" and (layout := self.store.layouts.use(key)):
            return Seen(key, layout)
        if need != "pixels" and (rows := self.store.rows.use(key)):
            return rows if need == "rows" else Seen(key, rows.layout)
        if hold := self._prefetcher.holds.get(key):
            return hold.image
        job = self._encoding.in_flight.get(key)
        return self.store.pixels.use(key) or (job.subject.image if job else self._engines.item(key))

    def _submit_file(
        self, file: KeyedFile, turn: Turn
    ) -> "asyncio.Future[Prepared | RaypoolError]":
        nbytes = counted_bytes(file.nbytes // file.pages, file.modality, self._budgets.queued)
        return self._preparing.submit(file.key, file, 1, nbytes, turn, file.modality != "image")

    def _reuse(self, image: Prepared) -> Reuse:
        if hold := self._prefetcher.holds.get(image.key):
            return "cached" if hold.rows and hold.rows.done() else "joined"
        return self._encodings.reuse(image)

    def _adds_work(self, key: Key, known: Seen | Encoded | Prepared | None) -> bool:
        if isinstance(known, Prepared):
            return key not in self.store.layouts and self._reuse(known) == "encoded"
        return known is None and key not in self._preparing.in_flight
