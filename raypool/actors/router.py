"""The one authority on what is cached and what is in flight.

It makes every preprocessor and encoder call, so it owns their results, and the cache outlives any
of them. It handles keys, costs and refs, and never opens a tensor.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from ray import ObjectRef
from ray.actor import ActorHandle

from raypool.actors.base import Actor, call
from raypool.actors.flights import Flights
from raypool.config import Config
from raypool.core.ladder import Ladder
from raypool.core.ledger import Ledger, entry_bytes
from raypool.core.packing import SLOTS, Batch, Packer
from raypool.errors import RaypoolError
from raypool.types import Encoded, Key, Layout, Prepared, Source

_ORIGINS_BYTES = 64 << 20


class Router(Actor):
    async def start(
        self,
        config: Config,
        ladder: Ladder,
        preprocessors: Sequence[ActorHandle],
        encoders: Sequence[ActorHandle],
    ) -> None:
        self._preprocessors = preprocessors
        self._encoders = encoders
        self._rows = Ledger[Encoded](config.cache.max_size)
        self._pixels = Ledger[Prepared](config.cache.max_pixels_size)
        self._origins = Ledger[tuple[Key, Layout]](_ORIGINS_BYTES)
        self._packer = Packer(ladder, len(encoders), config.router.max_wait_ms / 1000)
        self._files: dict[Key, ObjectRef] = {}
        self._preprocessor_load = [0] * len(preprocessors)
        self._preparing = Flights[ObjectRef, Prepared](self._withdraw_file)
        self._encoding = Flights[Prepared, Encoded](self._packer.withdraw)
        self._counts = Counter[str]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def warm(self, files: list[Any], width: int) -> int:
        """Fill the cache from the output of `raypool embed`. Returns how many images it holds."""
        stream = self._preprocessors[0].stored.remote(files, width)
        async for header in stream:
            key, layout, size = await call(header, "preprocessor")
            self._rows.put(
                key, Encoded(key, layout, await anext(stream)), entry_bytes(layout, size)
            )
        return len(self._rows)

    async def lookup(
        self, keys: Sequence[Key], pixels: bool = False
    ) -> list[Encoded | Prepared | None]:
        """What is known of each key. A hit takes this one call, and its file never travels.

        For a caller that needs `pixels`, rows do not count.
        """
        known = [self._known(key, pixels) for key in keys]
        self._counts["hit"] += sum(isinstance(image, Encoded) for image in known)
        return known

    async def prepare(
        self, key: Key, file: list[ObjectRef], pixels: bool = False
    ) -> Encoded | Prepared | RaypoolError:
        """The file's ref comes in a list, which keeps Ray from fetching it for the router."""
        if known := self._known(key, pixels):
            self._counts["hit"] += isinstance(known, Encoded)
            return known
        if key not in self._preparing:
            self._preparing.claim(key, file[0])
            self._files[key] = file[0]
        waiter = self._preparing.join(key)
        self._dispatch_files()
        return await waiter

    async def encode(
        self, images: Sequence[Prepared]
    ) -> list[tuple[Encoded | RaypoolError, Source]]:
        """Queue all of a request's images at once, and wait for their rows."""
        waiters, sources = zip(*map(self._request_rows, images), strict=True)
        self._counts.update(sources)
        self._dispatch_batches()
        return list(zip(await asyncio.gather(*waiters), sources, strict=True))

    async def vouch(self, origins: Mapping[Key, tuple[Key, Layout]]) -> None:
        """Note which image these tensors were rendered from. Sent back, they are that image."""
        for tensors, (key, layout) in origins.items():
            self._origins.put(tensors, (key, layout), entry_bytes(layout))

    async def origin(self, tensors: Key) -> tuple[Key, Layout] | None:
        return self._origins.use(tensors)

    async def reset_cache(self) -> int:
        """Returns how many images had rows. Work in flight goes on, and is cached."""
        entries = len(self._rows)
        self._rows.clear()
        self._pixels.clear()
        return entries

    def _known(self, key: Key, pixels: bool) -> Encoded | Prepared | None:
        rows = None if pixels else self._rows.use(key)
        return rows or self._pixels.use(key) or self._encoding.get(key)

    def _request_rows(
        self, image: Prepared
    ) -> tuple["asyncio.Future[Encoded | RaypoolError]", Source]:
        if cached := self._rows.use(image.key):
            ready = asyncio.get_running_loop().create_future()
            ready.set_result(cached)
            return ready, "hit"
        if image.key in self._encoding:
            return self._encoding.join(image.key), "joined"
        self._encoding.claim(image.key, image)
        self._packer.add(image.key, image.layout.cost, time.monotonic())
        return self._encoding.join(image.key), "miss"

    def _withdraw_file(self, key: Key) -> bool:
        return self._files.pop(key, None) is not None

    def _dispatch_files(self) -> None:
        load = self._preprocessor_load
        # A burst waits as files, which are a small fraction of their pixels.
        while self._files and min(load) < SLOTS and not self._packer.backlogged:
            key = next(iter(self._files))
            index = load.index(min(load))
            load[index] += 1
            self._spawn(self._run_file(index, key, self._files.pop(key)))

    async def _run_file(self, index: int, key: Key, file: ObjectRef) -> None:
        report, pixels = self._preprocessors[index].prepare.options(num_returns=2).remote(file)
        try:
            layout, size = await call(report, "preprocessor")
        except RaypoolError as error:
            self._preparing.land(key, error)
        else:
            image = Prepared(key, layout, pixels)
            self._pixels.put(key, image, entry_bytes(layout, size))
            self._preparing.land(key, image)
        self._preprocessor_load[index] -= 1
        self._dispatch_files()

    def _dispatch_batches(self) -> None:
        now_s = time.monotonic()
        while batch := self._packer.next_batch(now_s):
            self._spawn(self._run_batch(batch))
        if self._timer is not None:
            self._timer.cancel()
        if (due_s := self._packer.due_s) is not None and due_s > now_s:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(due_s - now_s, self._dispatch_batches)

    async def _run_batch(self, batch: Batch) -> None:
        images = [self._encoding[key] for key in batch.keys]
        encode = self._encoders[batch.encoder].encode.options(num_returns=1 + len(images))
        costs = [image.layout.cost for image in images]
        report, *refs = encode.remote(costs, batch.rung, *(image.pixels for image in images))
        try:
            outcomes = await call(report, "encoder")
            self._counts.update(batches=1, images_encoded=len(images))
        except RaypoolError as error:
            outcomes = [error] * len(images)
        for image, rows, outcome in zip(images, refs, outcomes, strict=True):
            if isinstance(outcome, RaypoolError):
                self._pixels.discard(image.key)
                self._encoding.land(image.key, outcome)
                continue
            encoded = Encoded(image.key, image.layout, rows)
            self._rows.put(image.key, encoded, entry_bytes(image.layout, outcome))
            self._encoding.land(image.key, encoded)
        self._packer.finish(batch)
        self._dispatch_batches()
        self._dispatch_files()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """As a task of its own, work outlives the request that began it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def status(self) -> dict[str, Any]:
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
            "preparing": len(self._preparing),
            "encoding": len(self._encoding),
            "waiters": self._preparing.waiters + self._encoding.waiters,
            "queued_cost": self._packer.waiting_cost,
            "rungs": list(self._packer.ladder.rungs),
            "max_batch_cost": self._packer.ladder.max_cost,
        }
