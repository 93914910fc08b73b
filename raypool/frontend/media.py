"""One prompt's media: its layouts are found at once, and its embeddings are fetched on demand."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from raypool.errors import (
    BadRequestError,
    DeadlineError,
    LostError,
    OverloadedError,
    RaypoolError,
    StaleError,
    UnavailableError,
)
from raypool.frontend.forecasts import Forecasts
from raypool.frontend.held_items import HeldItems
from raypool.frontend.item_files import ItemFiles
from raypool.frontend.look_ahead import LookAhead
from raypool.frontend.pool_client import PoolClient
from raypool.frontend.sender import Sender
from raypool.protocol.engine import Claim, Offer
from raypool.protocol.media import (
    Encoded,
    Key,
    Layout,
    Layouts,
    Need,
    Prepared,
    Purpose,
    Reuse,
    entry_bytes,
)
from raypool.results import SOURCES, Source
from raypool.router.client import TENSORS, OnSent

T = TypeVar("T")
_MAX_REMADE_AT_ONCE = 16


class RequestMedia:
    """The media of one prompt, from its files to its layouts and embeddings.

    It keeps the files, so that whatever the pool has evicted or lost can be made again.
    """

    def __init__(
        self, pool: PoolClient, files: ItemFiles, sender: Sender | None = None, priority: int = 0
    ) -> None:
        """A `sender` is given only if the pool has several API keys to keep apart."""
        self._pool, self._files, self._sender, self._priority = pool, files, sender, priority
        self.held = HeldItems(pool, files, priority)
        self._starting, self._remaking = asyncio.Lock(), asyncio.Semaphore(_MAX_REMADE_AT_ONCE)
        self._prefetching: asyncio.Task[RaypoolError | None] | None = None
        self._counting: list[asyncio.Task[RaypoolError | None]] = []
        """A task for each item of `use_adapted`. While it runs, the router counts the item's pixels
        against `router.max_queued_size`."""
        self._ahead: LookAhead | None = None
        self._counted: set[Key] = set()
        self._reuse: dict[Key, Reuse] = {}
        self._settled: list[Source] | None = None
        self.keys: list[Key] = []
        """The items' keys in the prompt's order. `prepare` sets them."""
        self.layouts: dict[Key, Layout] = {}

    async def prepare(
        self,
        need: Need = "layout",
        purpose: Purpose = "encode",
        max_cost: float | None = None,
        refusal: Callable[[], BadRequestError] | None = None,
        forecasts: Forecasts | None = None,
    ) -> Layouts:
        """Find each item's layout, decoding only new items. An overloaded pool raises here.

        Decoding stops as soon as the items so far have more embedding tokens than `max_cost`. That
        limit is the model's context length, unless `refusal` gives an error for another limit.
        `forecasts` is told of the files on their way to be decoded.
        """

        known: dict[Key, Layout] = {}

        async def find_layouts(keys: Sequence[Key], on_sent: OnSent | None = None) -> None:
            for key in keys if need == "layout" else ():
                if self._files.by_key[key].file and (layout := self._pool.layouts.use(key)):
                    known[key] = layout
            room = max_cost and max_cost - sum(layout.cost for layout in known.values())
            new = [key for key in dict.fromkeys(keys) if key not in known]
            if None in (items := await self.held.prepare(new, need, purpose, room, on_sent)):
                raise refusal() if refusal else _too_long(max_cost)
            self.held.hold(items)
            known.update((item.key, item.layout) for item in items)

        async def attempt() -> None:
            router = self._pool.router
            self.held.drop_all()
            known.clear()
            files = await self._files.find(router)
            if self._sender:
                await self._sender.check(self._files)
            if forecasts:
                forecasts.add_images(files)
            # Only a preprocessor opens a document. A page's layout tells how many there are.
            first_pages = self._files.first_pages
            if not self._files.has_counted_pages:
                await find_layouts(first_pages)
                self._files.count_pages([known[key].pages for key in first_pages])
                if forecasts:
                    forecasts.add_pages(
                        [(self._files.by_key[key], known[key]) for key in first_pages]
                    )
                files = await self._files.find(router)
                for key in set(first_pages) - self._files.by_key.keys():  # it is in no crowd
                    layout = known.pop(key)  # which has the page count, for the next request
                    self._pool.layouts.put(key, layout, entry_bytes(layout))
                    self.held.drop(key)
            self.keys = [file.key for file in files]
            on_sent = partial(forecasts.add_clips, files) if forecasts else None
            await find_layouts(self.keys, on_sent)
            self.layouts = {key: known[key] for key in self._files.by_key}
            for key, file in self._files.by_key.items():  # a client may name any key
                if (actual := known[key].modality) != file.modality:
                    raise self.about(key, BadRequestError(f"its key is that of {actual}"))
            await self._files.uuids.remember(router)  # only now, so a broken file takes no uuid
            if self._sender:
                await self._sender.note_sent(self._files, need)

        await self._pool.retry(attempt, "a preprocessor")
        return [(key, self.layouts[key]) for key in self.keys]

    async def check_room(self) -> None:
        """Raise if these items would add work to a full pool. Nothing is prepared."""

        async def attempt() -> None:
            files = await self._files.find(router := self._pool.router)
            if new := [file.key for file in files if file.key not in self._pool.layouts]:
                await router.check_room(new)

        await self._pool.retry(attempt, "the router")

    async def prepare_again(self, keys: Sequence[Key]) -> bool:
        """Get the pixels of items whose embeddings were evicted. Returns whether `start` has them.

        The files wait their turn as new ones do. But the request is already admitted, so if the
        pool refuses them or fails, an encoder makes the embeddings when the engine asks.
        """
        keys = [key for key in keys if self._files.has_content(key) and not self.held.get(key)]
        if not keys or self._prefetching is not None:
            return False
        try:
            items = await self.held.prepare(keys, "pixels", "encode", max_cost=math.inf)
        except (DeadlineError, OverloadedError, UnavailableError):
            return False
        self.held.hold(items)
        return True

    async def start(
        self, skips_seen: bool = True, offer: Offer | None = None
    ) -> list[tuple[Claim, Prepared]]:
        """Queue the new items for encoding, without waiting for their embeddings.

        Returns the items that are left to the engine of the `offer`. Only the first call has any.
        """

        async def attempt() -> list[tuple[Claim, Prepared]]:
            new = self.held.prepared
            claims: dict[Key, Claim] = {}
            if new and self._prefetching is None:
                stream = self._pool.router.start([*new.values()], skips_seen, offer, self._priority)
                self._reuse, claims = await anext(stream)
                # In the request's context, the task would form a cycle that keeps the files alive.
                self._prefetching = asyncio.create_task(_ending(stream), context=Context())
                self._counted.update(self._reuse)
                await asyncio.sleep(0)  # once that task runs, cancelling it closes the stream
            self.held.drop_pixels()
            return [(claim, new[key]) for key, claim in claims.items()]

        async with self._starting:  # once for all of a request's beams
            return await self._pool.retry(attempt, "the router")

    def look_ahead(self, keys: Sequence[Key]) -> None:
        """Begin to fetch the refs of these items' embeddings, as the engine will likely ask."""
        if keys and self._ahead is None:
            self._ahead = LookAhead(self._pool.router, keys)

    async def aclose(self) -> None:
        """Let the router release the embeddings that it keeps for this request."""
        if self._prefetching is not None:
            self._prefetching.cancel()
        for task in self._counting:
            task.cancel()
        if self._ahead is not None:
            self._ahead.close()

    @property
    def new(self) -> list[Key]:
        """The keys of the items that `start` queued or joined, as they had no embeddings yet."""
        return [key for key, reuse in self._reuse.items() if reuse in ("joined", "encoded")]

    async def watch_encoders(self) -> None:
        """Raise if the encoders stall, even if the engine has not asked for these items yet."""
        if self._prefetching is not None:
            await asyncio.wait([self._prefetching])
            if not self._prefetching.cancelled() and isinstance(
                end := self._prefetching.result(), DeadlineError
            ):
                raise end

    @property
    def is_settled(self) -> bool:
        return self._settled is not None

    async def settle(self, reuse: Counter[Reuse] | None = None) -> list[Source]:
        """Record and return where each item's embeddings came from. Call it after the prefill.

        An item whose embeddings nobody asked for was covered by the engine's caches, and counts as
        a hit.
        """
        if self._settled is None:
            for key, layout in self.layouts.items():
                self._pool.layouts.put(key, layout, entry_bytes(layout))
            for name in ("cache_hits", "cache_covered"):
                self._pool.events.count(name, by=len(self.layouts) - len(self._reuse))
            self._reuse = {key: self._reuse.get(key, "covered") for key in self.layouts}
            if reuse is not None:
                reuse.update(self._reuse.values())
            self._settled = [SOURCES[each] for each in self._reuse.values()]
            await self.aclose()
        return self._settled

    async def sources_for_sender(self) -> list[Source]:
        """Like `settle`, but an item that another client had encoded is reported as a miss.

        Call it after `use` has run for every item.
        """
        sources = await self.settle()
        if self._sender is None:
            return sources
        known = await self._sender.known()
        return [SOURCES[self._reuse[key]] if key in known else "miss" for key in self.layouts]

    async def use(self, key: Key, using: Callable[[Encoded], Awaitable[T]]) -> T:
        """Call `using` with an item's embeddings, and again with new ones if they are lost.

        The request is already admitted, so this never fails with a 429.
        """

        async def attempt() -> T:
            image = await self._encoded(key)
            if self._sender:
                self._sender.note_used(key, image)
            try:
                return await using(image)
            except StaleError:
                # The router drops stale embeddings itself, or else the engine is not yet updated.
                self.held.drop(key)
                raise
            except LostError:
                pieces = zip(image.tiles, image.rows, strict=False)
                await self.held.forget({key: image.rows[0], **dict(pieces)})
                raise

        return await self._pool.retry(attempt, "an encoder")

    async def use_adapted(self, key: Key, using: Callable[[Prepared], Awaitable[None]]) -> None:
        """Call `using` with an item's pixels, for an engine whose tower has an adapter.

        The pool's embeddings are of no use to that engine, so the item counts as encoded.
        """
        self._reuse[key] = "encoded"
        if self.layouts[key].claimed:  # tensors that do not fit their span would crash the engine
            await self.use(key, lambda _: asyncio.sleep(0))

        async def counted(item: Prepared) -> None:
            await using(item)
            stream = self._pool.router.count_pixels(item.nbytes)
            self._counting.append(asyncio.create_task(_ending(stream), context=Context()))

        async with self._remaking:
            await self.held.use_pixels(key, counted)
        if self._files.has_content(key):
            self.held.drop(key)

    async def _encoded(self, key: Key) -> Encoded:
        router, is_counted = self._pool.router, key in self._counted
        if isinstance(held := self.held.get(key), Encoded):
            return held
        self._counted.add(key)
        if self._ahead and (early := await self._ahead.take(key)):
            self._pool.events.count("cache_hits", by=not is_counted)
            self._pool.events.count("rows_saved", by=early.layout.cost * (not is_counted))
            self._reuse.setdefault(key, "cached")
            return early
        try:
            if not (found := await router.rows(key, held, is_counted, self._priority)):
                async with self._remaking:
                    (image,) = await self.held.prepare([key], "pixels", "rebuild")
                    found = await router.rows(key, image, is_counted, self._priority)
            assert found is not None
            if isinstance(rows := found[0], RaypoolError):
                raise self.about(key, rows)
        except LostError:  # perhaps the pixels, or a uuid's file, which the router owned
            self.held.drop(key)
            await self._files.find(router)
            raise
        self._reuse.setdefault(key, found[1])
        return rows

    def about(self, key: Key, failure: RaypoolError) -> RaypoolError:
        """The error for the client, which names the item that has failed."""
        if failure.status == 500 and self.layouts[key].claimed:
            cause = f"its tensors do not give the embeddings of its span: {failure}"
            failure = BadRequestError(cause, param=TENSORS)
        return self._files.about(key, failure)


def _too_long(context: float | None) -> BadRequestError:
    """The error has vLLM's wording, which tells clients to shorten a conversation."""
    return BadRequestError(
        f"The input's length exceeds model's maximum context length ({context}) "
        "with its images, pages and clips alone; send fewer or smaller ones",
        param="messages",
    )


async def _ending(stream: AsyncGenerator[Any, None]) -> RaypoolError | None:
    """Keep a stream open until it ends, and return its error, if any."""
    try:
        return await anext(stream, None)
    except RaypoolError as error:
        return error
