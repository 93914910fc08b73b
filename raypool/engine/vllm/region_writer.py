"""Forwards the scheduler's requests for embeddings, and writes the answers to the region."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple
from uuid import uuid4

import torch

from raypool.device.region import Extent, Region
from raypool.encoders.vllm.processor.spans import ranges_of
from raypool.engine.vllm.core_messages import (
    CoreSocket,
    Filled,
    Message,
    RequestTag,
    Slots,
    Started,
    Wake,
    set_tag,
)
from raypool.errors import RaypoolError, StaleError
from raypool.protocol.engine import EmbeddingRequest, EmbeddingWait, Generation, Runs
from raypool.protocol.media import Key, Rows, TowerVersion
from raypool.runtime.streams import Send


class _Caller(NamedTuple):
    width: int
    send: Send


class RegionWriter:
    """Owns the staging region, and fills the slots that the scheduler assigns.

    It runs in the engine's actor, and asks each request's front end for the embeddings.
    """

    def __init__(self, core: CoreSocket, nbytes: int, dtype: str) -> None:
        self.region, self._dtype, self._core = Region(nbytes), dtype, core
        self.images = self.nbytes = 0
        """How many items and bytes have been written so far."""
        self.tower: TowerVersion = ""
        self._callers: dict[str, _Caller] = {}
        self._started: set[str] = set()
        self._open: dict[int, tuple[_Caller, Runs]] = {}
        # One thread, so that a write to a slot that was withdrawn ends before the next begins.
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="rows")
        core.listeners.append(self._hear)

    @contextmanager
    def calling(
        self, generation: Generation, width: int, new: list[Key], send: Send
    ) -> Iterator[None]:
        """Tag a generation with a new caller, and `send` it the scheduler's messages."""
        costs = [span.get_num_embeds() for span in ranges_of(generation.prompt)]
        nbytes = width * getattr(torch, self._dtype).itemsize * max(costs, default=0)
        if nbytes > self.region.nbytes:  # only if the embeddings are wider than the model declares
            raise RaypoolError(
                f"an image has {nbytes:,} bytes of embeddings; raise engine.region_size"
            )
        name, caller = uuid4().hex, _Caller(width, send)
        set_tag(generation.params, RequestTag(name, width, new, claims={}))
        self._callers[name] = caller
        try:
            yield
        finally:
            del self._callers[name]
            self._started.discard(name)

    def wake_scheduler(self) -> None:
        """Call this as a request leaves for the core, which sleeps while it awaits embeddings."""
        if self._open:
            self._core.send(Wake())

    def has_started(self, caller: str) -> bool:
        return caller in self._started

    def is_open(self, ticket: int) -> bool:
        return ticket in self._open

    async def fill(self, ticket: int, pieces: Sequence[Rows], tower: TowerVersion = "") -> None:
        """Write an item's embeddings to its slot, unless the scheduler has withdrawn the ticket.

        The embeddings are checked here, because a wrong shape would kill vLLM's core.
        """
        if ticket not in self._open:
            return
        if tower != self.tower:
            raise StaleError("the embeddings come from another version of the tower")
        caller, runs = self._open[ticket]
        nbytes = sum(length for _, length in runs)
        is_alike = all((p.shape[1:], p.dtype) == ((caller.width,), self._dtype) for p in pieces)
        if not is_alike or sum(piece.data.nbytes for piece in pieces) != nbytes:
            got = " and ".join(f"{piece.dtype}{[*piece.shape]}" for piece in pieces) or "none"
            expected = f"{nbytes:,} bytes of {self._dtype} embeddings of width {caller.width}"
            raise RaypoolError(f"expected {expected}, got {got}")
        del self._open[ticket]
        self.images, self.nbytes = self.images + 1, self.nbytes + nbytes
        writing = asyncio.wrap_future(self._writer.submit(self.region.write, runs, pieces))
        await asyncio.shield(self._announce(ticket, writing))  # even if the caller leaves

    async def _announce(self, ticket: int, writing: "asyncio.Future[Extent]") -> None:
        await writing
        self._core.send(Filled(ticket))

    def _hear(self, message: Message) -> None:
        match message:
            case Started(callers):
                self._started.update(self._callers.keys() & callers)
            case Slots(withdrawn, fills, waits):
                for ticket in withdrawn:
                    self._open.pop(ticket, None)
                for ticket, name, key, runs in fills:
                    # If the caller has left, the scheduler will soon ask another caller.
                    if caller := self._callers.get(name):
                        self._open[ticket] = caller, runs
                        caller.send(EmbeddingRequest(ticket, key))
                for name, seconds in waits:
                    if caller := self._callers.get(name):
                        caller.send(EmbeddingWait(seconds))

    def close(self) -> None:
        """Blocks until the last write has ended."""
        self._writer.shutdown()
        self.region.close()
