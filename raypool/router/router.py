"""The one authority on what is cached, what is in flight and what is admitted.

The router's process makes every preprocessor and encoder call (`workers.py`). So it owns their
results in Ray, and the cache outlives any worker. The router handles keys, costs and refs, and
never opens a tensor.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from ray.actor import ActorHandle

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
from raypool.router.engine_work import Claimed, EngineWork
from raypool.router.policy.admission import MAX_IMAGES, Load, counted_bytes, refusal
from raypool.router.policy.budgets import Budgets
from raypool.router.policy.packing import BATCHES_PER_WORKER, Turn
from raypool.router.policy.sides import Costs, prefers_engine
from raypool.router.prefetch import Encoding, Hold, Prefetcher
from raypool.router.records import ClientRecords, EngineAssignments
from raypool.router.stalls import unless_stalled
from raypool.router.work_queue import resolved
from raypool.router.workers import Piece, Workers
from raypool.runtime.calls import call

_MIN_FILES_AT_ONCE = 16
_OLD_TOWER = "the tower has changed since the image was encoded"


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
        packer = self._encoding.packer
        # During a burst, items wait as files, which are far smaller than their pixels.
        self._preparing.is_held = lambda: packer.backlogged or self._waits_for_engines()
        self._encoding.on_progress = self._preparing.dispatch
        self._prefetcher = Prefetcher(budgets.ahead // budgets.row_bytes, self._queue)
        self._reported_cost = 0
        self.assignments = EngineAssignments()
        self.clients = ClientRecords(self.store)
        packer.engine_load = self.assignments.affinity.load
        self.engine_work = EngineWork(self.store, self._meter, self.assignments.affinity)
        self.engine_work.is_encoding = self._encoding.in_flight.__contains__
        self.engine_work.on_progress = self._preparing.dispatch
        self.is_asleep = False
        """Whether any encoder is asleep. A lack of progress is then not a failure."""

    # For requests

    async def lookup(
        self, needs: Mapping[Key, Need], purpose: Purpose
    ) -> list[Seen | Encoded | Prepared | None]:
        """Return what the pool has for each key, or `None` for a key that it lacks.

        If any key would add work and the pool is full, the whole call is refused.
        """
        known = [self._known(key, need) for key, need in needs.items()]
        if purpose == "encode" and any(map(self._adds_work, needs, known)):
            if refused := refusal(self._admitted(), self._config, self._budgets.queued):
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
        is_urgent = self._passes_backlog(priority)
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
            async with self._while_preprocessors_work():
                return await asyncio.gather(*waiters)
        queue_next(max(_MIN_FILES_AT_ONCE, 2 * BATCHES_PER_WORKER * len(queue.packer.workers)))
        results: list[Any] = []
        needs_pixels = purpose != "describe" or need != "layout"
        room = self._budgets.queued if need == "rows" else math.inf
        try:
            while waiters:
                async with self._while_preprocessors_work():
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
        turn, reuses = self._turn(images, priority), {}
        holds, claims = list[Hold](), list[Claimed]()
        with ExitStack() as holding:
            holding.callback(self._preparing.dispatch)  # files may have waited for this room
            for image in images:
                reuses[image.key] = reuse = self._reuse(image)
                self._meter.count(reuse)
                if offer and self._goes_to_engine(image, reuse, offer):
                    claiming = self.engine_work.claiming(image, offer.engine)
                    claims.append(holding.enter_context(claiming))
                else:
                    self.engine_work.take_back(image.key)
                    for key in self._pieces(image):
                        self._encoding.packer.promote(key, turn)
                    holds.append(holding.enter_context(self._prefetcher.holding(image, turn)))
            yield Started(reuses, {each.item.key: each.claim for each in claims})
            with ExitStack() as awaiting:
                if offer:
                    cost = sum(hold.image.layout.cost for hold in holds)
                    awaiting.enter_context(self.engine_work.awaiting(cost, offer.engine))
                for hold in holds:
                    async with self._while_encoders_work(hold):
                        await hold.is_over.wait()
            for claimed in claims:
                await claimed.is_over.wait()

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
            else self._queue(image, self._turn([image], priority))
        )
        async with self._while_encoders_work():
            made = await rows
        if isinstance(made, Encoded) and made.tower != self.store.tower:
            return StaleError(_OLD_TOWER), reuse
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
        self.engine_work.note_reset()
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

    def set_workers(
        self,
        preprocessors: Sequence[ActorHandle],
        encoders: Sequence[ActorHandle],
        hosts: Mapping[ActorHandle, int],
    ) -> None:
        """Replace the workers. A worker that is left out finishes its batches, and gets no more."""
        self._encoding.packer.hosts = hosts
        self._encoding.set_workers(encoders)
        self._preparing.set_workers(preprocessors)
        self._forecasting.set_workers(preprocessors)

    def is_using(self, encoder: ActorHandle) -> bool:
        packer = self._encoding.packer
        return encoder in packer.workers or packer.outstanding_cost(encoder) > 0

    def events(self) -> Events:
        """The events since the last call."""
        evictions = self.store.rows.lru.evictions - self._meter.totals["cache_evictions"]
        self._meter.count("cache_evictions", evictions)
        return self._meter.events.take()

    def report(self) -> RouterReport:
        before, self._reported_cost = self._reported_cost, self._meter.totals["rows_encoded"]
        # The load leaves out the items that wait for an engine, as more encoders would not help.
        return RouterReport(self._load(), self._reported_cost - before)

    def status(self) -> RouterStatus:
        packer, load, totals = self._encoding.packer, self._admitted(), self._meter.totals
        return {
            "images_encoded": totals["images_encoded"],
            "cache": self.store.status(totals),
            "images_encoded_in_engines": totals["images_encoded_in_engines"],
            "images_encoded_twice": totals["images_encoded_twice"],
            "left_to_engines": len(self.engine_work),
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
        return self.store.pixels.use(key) or (
            job.subject.image if job else self.engine_work.item(key)
        )

    def _goes_to_engine(self, image: Prepared, reuse: Reuse, offer: Offer) -> bool:
        """Whether the request's engine is to encode this item with its own tower."""
        if reuse != "encoded":
            return self.engine_work.claimant(image.key) == offer.engine
        # An item that may crash a tower must fail alone, as it does in an encoder.
        is_suspect = image.layout.claimed or image.key in self._encoding.deaths
        if is_suspect or not self.engine_work.is_following(offer.engine):
            return False
        if (side := self._config.router.encode_on) != "auto":
            return side == "engines"
        if image.tiles:  # other items may share them
            return False
        if self._encoding.packer.limits.is_too_large(image.layout.cost):
            return True
        costs = self._costs(image.layout.cost, offer)
        return costs is not None and prefers_engine(costs)

    def _costs(self, tokens: int, offer: Offer) -> Costs | None:
        """What an item would take on either side, or `None` until an encoder has been measured."""
        rate, trip_s, engines = self._meter.rate.value, self._meter.trip_s.value, self.engine_work
        if rate is None or trip_s is None:
            return None
        queued = self._encoding.cost + self._prefetcher.waiting_cost
        encoders, own_s = len(self._encoding.packer.workers), 1 / rate / offer.tower_ranks
        has_idle = len(self._encoding.in_flight) + self._prefetcher.waiting < encoders
        return Costs(
            encoder_wait_s=0 if has_idle else queued / rate / encoders if encoders else math.inf,
            encoder_tower_s=tokens / rate,
            trip_s=2 * tokens * trip_s,  # the way on from the store costs about as much
            engine_wait_s=engines.wait_s(offer.engine, own_s, offer.counted_tokens),
            engine_tower_s=tokens * own_s,
            is_interactive=engines.is_interactive(offer.engine),
        )

    def _submit_file(
        self, file: KeyedFile, turn: Turn
    ) -> "asyncio.Future[Prepared | RaypoolError]":
        nbytes = counted_bytes(file.nbytes // file.pages, file.modality, self._budgets.queued)
        return self._preparing.submit(file.key, file, 1, nbytes, turn, file.modality != "image")

    def _is_new(self, key: Key) -> bool:
        return key not in self.store.rows.lru and key not in self._encoding.in_flight

    def _reuse(self, image: Prepared) -> Reuse:
        if hold := self._prefetcher.holds.get(image.key):
            return "cached" if hold.rows and hold.rows.done() else "joined"
        if image.key not in self.store.rows.lru and image.key in self.engine_work:
            return "joined"
        keys = self._pieces(image)
        if any(map(self._is_new, keys)):
            return "encoded"
        return "cached" if all(key in self.store.rows.lru for key in keys) else "joined"

    def _pieces(self, image: Prepared) -> tuple[Key, ...]:
        """The keys that an item's embeddings are cached under: its tiles' keys, or its own.

        An item that is cached under its own key needs no tiles. A preloaded item has none.
        """
        return image.tiles if image.tiles and image.key not in self.store.rows.lru else (image.key,)

    def _while_encoders_work(self, hold: Hold | None = None) -> AbstractAsyncContextManager[None]:
        """Fail a wait for embeddings if the encoders stall.

        Embeddings that are finished may wait long for their engine, which is not a stall.
        """

        def is_excused() -> bool:
            is_made = bool(hold and hold.rows and hold.rows.done())
            return self.is_asleep or is_made or not self._encoding.in_flight

        limit_s, totals = self._config.recovery.wait_timeout_s, self._meter.totals
        return unless_stalled("an encoder", limit_s, lambda: totals["batches"], is_excused)

    def _while_preprocessors_work(self) -> AbstractAsyncContextManager[None]:
        """Fail a wait for layouts if the preprocessors stall.

        Files are held back while the encoders or the engines are busy, which is not a stall.
        """

        def progress() -> tuple[int, int]:
            return self._meter.files, self._meter.totals["batches"]

        def is_excused() -> bool:
            return self.is_asleep or (self._waits_for_engines() and not self._encoding.cost)

        limit_s = self._config.recovery.wait_timeout_s
        return unless_stalled("a preprocessor", limit_s, progress, is_excused)

    def _passes_backlog(self, priority: int) -> bool:
        """Whether files are held back only by work that a request of this priority goes before."""
        packer, prefetcher = self._encoding.packer, self._prefetcher
        would_pass = packer.would_pass(priority) or prefetcher.would_pass(priority)
        return would_pass and not (
            packer.is_backlogged_for(priority) or prefetcher.would_wait(priority)
        )

    def _waits_for_engines(self) -> bool:
        waiting = self._prefetcher.waiting_bytes + self.engine_work.claimed_bytes
        return waiting >= self._budgets.queued

    def _turn(self, images: Sequence[Prepared], priority: int) -> Turn:
        return self._encoding.packer.take_turn(
            sum(len(image.tiles) or 1 for image in images), priority
        )

    def _queue(self, image: Prepared, turn: Turn) -> Encoding:
        """Queue the pieces of an item that the cache lacks. Cancelling the task withdraws them."""
        if begun := self.engine_work.rows(image.key):
            return asyncio.create_task(self._join_engine(begun, image, turn))
        self.engine_work.take_back(image.key)
        keys, waiters = self._pieces(image), []
        first = next((index for index, key in enumerate(keys) if self._is_new(key)), None)
        equal = [image.layout.cost // len(keys)] * len(keys)
        costs = image.tile_costs if image.tile_costs and len(keys) > 1 else equal
        for index, key in enumerate(keys):
            share = costs[index], image.nbytes // len(keys)
            piece, cached = Piece(image, index, index == first), self.store.rows.use(key)
            self._meter.count("rows_saved", costs[index] * bool(cached))
            waiters.append(
                resolved(cached) if cached else self._encoding.submit(key, piece, *share, turn)
            )
        # Dispatch on the next turn of the loop, so that items that arrive together share batches.
        asyncio.get_running_loop().call_soon(self._encoding.dispatch)
        assembling = asyncio.create_task(self._assemble(image, waiters))
        assembling.add_done_callback(lambda _: [waiter.cancel() for waiter in waiters])
        return assembling

    async def _join_engine(
        self, begun: Awaitable[Encoded | None], image: Prepared, turn: Turn
    ) -> Encoded | RaypoolError:
        return await begun or await self._queue(image, turn)

    async def _assemble(self, image: Prepared, waiters: list[Any]) -> Encoded | RaypoolError:
        pieces = [await waiter for waiter in waiters]
        if failure := next((piece for piece in pieces if isinstance(piece, RaypoolError)), None):
            return failure
        if any(piece.tower != self.store.tower for piece in pieces):
            return StaleError(_OLD_TOWER)
        self.store.note_encoded(image.key, image.layout)
        if len(pieces) == 1:
            return pieces[0]
        rows = tuple(piece.rows[0] for piece in pieces)
        whole = Encoded(image.key, image.layout, rows, image.tiles, self.store.tower)
        self.store.rows.put_tiled(whole)
        return whole

    def _load(self) -> Load:
        """The work in both queues. A file's unknown cost and size are taken from recent images."""
        files, images, meter = self._preparing, self._encoding, self._meter
        cost = images.cost + files.cost * (meter.image_cost.value or 1)
        nbytes = images.nbytes + max(
            files.nbytes, int(files.cost * (meter.pixels_bytes.value or 0))
        )
        count = len(files.in_flight) + len(images.in_flight)
        return Load(cost, nbytes, len(images.packer.workers), meter.rate.value, count)

    def _admitted(self) -> Load:
        """The work in both queues, plus the items that wait in the prefetcher or in engines."""
        load, prefetcher = self._load(), self._prefetcher
        cost = load.cost + prefetcher.waiting_cost
        nbytes = load.nbytes + prefetcher.waiting_bytes + self.engine_work.claimed_bytes
        return replace(load, cost=cost, nbytes=nbytes, images=load.images + prefetcher.waiting)

    def _adds_work(self, key: Key, known: Seen | Encoded | Prepared | None) -> bool:
        if isinstance(known, Prepared):
            return key not in self.store.layouts and self._reuse(known) == "encoded"
        return known is None and key not in self._preparing.in_flight
