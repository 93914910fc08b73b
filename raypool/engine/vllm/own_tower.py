"""The actor's part when an engine encodes an item itself: pixels go in, and embeddings come out."""

import asyncio
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from vllm.config import ModelConfig

from raypool.device.region import Region
from raypool.encoders.vllm.processor.tensors import unpack_whole
from raypool.engine.vllm.core_messages import (
    Begun,
    CoreSocket,
    Freed,
    Message,
    Saved,
    Withdrawn,
    tag_of,
)
from raypool.engine.vllm.verdicts import Verdicts
from raypool.errors import LostError
from raypool.media.rows import dtype_name
from raypool.protocol.engine import BegunItem, Claim, Generation, PixelRequest, Submission
from raypool.protocol.media import Key, Layout, Prepared, Rows
from raypool.runtime.calls import fetch
from raypool.runtime.streams import Send

_KEPT_S = 2
"""How long embeddings wait in the outbox for a router that has not asked for them."""


class _Offered(NamedTuple):
    """The claimed items of one submission."""

    layouts: Mapping[Key, Layout]
    width: int
    updates: int
    """How many updates of its weights the engine had followed when the submission came."""
    drop_pixels: Callable[[], None] = lambda: None
    """Frees the actor's copy of the pixels, once the core has its own."""
    unkept: Collection[Key] = ()
    """The items whose embeddings the pool does not want."""


@dataclass
class _Leaving:
    """An item that the tower has begun, until its embeddings have left the outbox."""

    begun: Begun | None = None
    offered: _Offered | None = None
    """`None` if the request left before the actor heard that its item was begun."""
    is_sound: bool = False
    is_saved: asyncio.Event = field(default_factory=asyncio.Event)


class OwnTower:
    """Puts the pixels of claimed items into prompts, and hands their embeddings to the router."""

    def __init__(
        self, core: CoreSocket, outbox_bytes: int, model: ModelConfig, updates: Callable[[], int]
    ) -> None:
        """Without an outbox, the engine takes no claims. `updates` counts weight updates."""
        self.outbox = Region(outbox_bytes) if outbox_bytes else None
        self.verdicts = Verdicts(updates)
        self.images = 0
        """How many items the tower has begun."""
        self.on_begun: Callable[[BegunItem], None] = lambda _: None
        self._core, self._model, self._updates = core, model, updates
        self._tickets = count()
        self._asked: dict[int, asyncio.Future[Sequence[Prepared]]] = {}
        self._offered: dict[str, _Offered] = {}  # by caller
        self._leaving = defaultdict[int, _Leaving](_Leaving)  # by ticket
        core.listeners.append(self._hear)

    @asynccontextmanager
    async def with_pixels(self, submission: Submission, send: Send) -> AsyncIterator[None]:
        """Give a tagged generation the pixels of its claimed items, and the claims on them.

        An item whose pixels are lost gets no claim, so the scheduler asks for its embeddings.
        """
        caller = tag_of(submission.generation.params).caller
        offered = _Offered({}, submission.width, self._updates())
        self._offered[caller] = (
            await self._fill(offered, submission, send) if submission.claims else offered
        )
        try:
            yield
        finally:
            del self._offered[caller]

    async def _fill(self, offered: _Offered, submission: Submission, send: Send) -> _Offered:
        generation, layouts = submission.generation, {}
        inputs = generation.prompt["mm_kwargs"]
        without_pixels = {modality: [*each] for modality, each in inputs.items()}
        for item in (items := await self._ask_for_pixels(send)):
            if self.outbox and self._nbytes(item.layout, offered.width) <= self.outbox.nbytes:
                with suppress(LostError):
                    pieces = await fetch(item.pixels)
                    await asyncio.to_thread(self._insert, generation, item.key, pieces)
                    tag_of(generation.params).claims[item.key] = submission.claims[item.key]
                    layouts[item.key] = item.layout
        return offered._replace(
            layouts=layouts,
            drop_pixels=partial(inputs.update, without_pixels),
            unkept={item.key for item in items if not item.is_kept},
        )

    async def _ask_for_pixels(self, send: Send) -> Sequence[Prepared]:
        self._asked[ticket := next(self._tickets)] = asyncio.get_running_loop().create_future()
        try:
            send(PixelRequest(ticket))
            return await self._asked[ticket]
        finally:
            del self._asked[ticket]

    def supply(self, ticket: int, items: Sequence[Prepared]) -> None:
        if (asked := self._asked.get(ticket)) and not asked.done():
            asked.set_result(items)

    def _nbytes(self, layout: Layout, width: int) -> int:
        return layout.cost * width * self._model.dtype.itemsize

    def _insert(self, generation: Generation, key: Key, pieces: Sequence[Any]) -> None:
        """Replace an item's metadata in the prompt with all that the processor made of it."""
        whole = None
        for modality, keys in generation.prompt["mm_hashes"].items():
            inputs = generation.prompt["mm_kwargs"][modality]
            for index in (index for index, each in enumerate(keys) if each == key):
                whole = whole or unpack_whole(pieces, inputs[index], modality, self._model)
                inputs[index] = whole

    def withdraw(self, key: Key, claim: Claim) -> None:
        self._core.send(Withdrawn(key, claim))

    def _hear(self, message: Message) -> None:
        """Follow an item. Its two messages come from two processes, and so in either order."""
        if not isinstance(message, Begun | Saved):
            return
        leaving = self._leaving[ticket := message.ticket]
        if isinstance(message, Saved):
            leaving.is_sound = message.is_sound
            leaving.is_saved.set()
        else:
            self.images += 1
            self.verdicts.expect(ticket, message.key)
            leaving.begun, leaving.offered = message, self._offered.get(message.caller)
            if leaving.offered:
                leaving.offered.drop_pixels()
                self.on_begun(BegunItem(ticket, message.key, leaving.offered.layouts[message.key]))
        if leaving.begun and leaving.is_saved.is_set():
            self.verdicts.give(ticket, leaving.is_sound)
            is_wanted = leaving.offered and leaving.begun.key not in leaving.offered.unkept
            asyncio.get_running_loop().call_later(_KEPT_S if is_wanted else 0, self._drop, ticket)

    def _drop(self, ticket: int) -> None:
        if self._leaving.pop(ticket, None):
            self._core.send(Freed(ticket))

    async def take(self, ticket: int) -> Rows | None:
        """Wait for a begun item's embeddings. `None` means that they are not fit for the cache.

        The result is a view of the outbox, whose bytes are freed once nobody holds the view.
        """
        if leaving := self._leaving.get(ticket):
            await leaving.is_saved.wait()
        if not (leaving := self._leaving.get(ticket)):
            return None
        assert leaving.begun and leaving.offered and self.outbox
        layouts, width, updates, _, unkept = leaving.offered
        # After an update, nothing tells which weights made these embeddings.
        if not leaving.is_sound or updates != self._updates() or leaving.begun.key in unkept:
            self._drop(ticket)
            return None
        del self._leaving[ticket]
        layout, loop = layouts[leaving.begun.key], asyncio.get_running_loop()
        data = self.outbox.view(leaving.begun.start, self._nbytes(layout, width))
        freeing = weakref.finalize(data, loop.call_soon_threadsafe, self._core.send, Freed(ticket))
        freeing.atexit = False
        return Rows(data, (layout.cost, width), dtype_name(self._model.dtype))

    def close(self) -> None:
        if self.outbox is not None:
            self.outbox.close()
