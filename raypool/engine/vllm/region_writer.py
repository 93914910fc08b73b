"""Forwards the scheduler's requests for embeddings, and writes the answers to the region."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import torch
import zmq
import zmq.asyncio
from vllm.utils.network_utils import get_open_zmq_ipc_path

from raypool.device.region import Region
from raypool.encoders.vllm.processor.spans import ranges_of
from raypool.errors import RaypoolError, StaleError
from raypool.protocol.engine import EmbeddingRequest, EmbeddingWait, Generation, Runs
from raypool.protocol.media import Key, Rows, TowerVersion
from raypool.runtime.streams import Send

CALLER = "raypool_caller"
"""The key of the `RequestTag` in `extra_args`, which reach the scheduler with all `n` samples."""


class RequestTag(NamedTuple):
    """What the engine's actor attaches to a request, for the connector in vLLM's scheduler.

    `caller` is a unique name for one call of `Engine.generate`. `width` is its embeddings' width.
    """

    caller: str
    width: int
    new: list[Key]
    """The keys of the items that are still being encoded."""


class StepDecisions(NamedTuple):
    """The scheduler's message to the region writer about one step.

    The writer answers each of the `fills` with its ticket, once the slot is written.
    """

    withdrawn: list[int]
    fills: list[tuple[int, str, Key, Runs]]
    """The new slots, each as its ticket, the caller to ask, the item's key and where to write."""
    waits: list[tuple[str, float]]
    """The callers whose wait for embeddings has ended, each with the wait's length in seconds."""
    started: Sequence[str] = ()
    """The callers whose requests are in their first step. They are suspects if the core dies."""


class _Caller(NamedTuple):
    width: int
    send: Send


def caller_of(generation: Generation) -> str:
    """Return the caller's name with which `RegionWriter.calling` tagged the generation."""
    return RequestTag(*generation.params.extra_args[CALLER]).caller


def open_socket(context: Any) -> Any:
    """Open one end of the socket between the writer and the connector. Sending never blocks.

    They need a socket of their own, because vLLM's calls into its core cannot reach a connector.
    """
    socket = context.socket(zmq.PAIR)
    socket.hwm = socket.linger = 0
    return socket


class RegionWriter:
    """Owns the staging region, and fills the slots that the scheduler assigns.

    It runs in the engine's actor, and asks each request's front end for the embeddings.
    """

    def __init__(self, nbytes: int, dtype: str) -> None:
        self.region, self._dtype = Region(nbytes), dtype
        self.address = get_open_zmq_ipc_path()
        self.images = self.nbytes = 0
        """How many items and bytes have been written so far."""
        self.tower: TowerVersion = ""
        self._socket = open_socket(zmq.asyncio.Context.instance())
        self._socket.bind(self.address)
        self._callers: dict[str, _Caller] = {}
        self._started: set[str] = set()
        self._open: dict[int, tuple[_Caller, Runs]] = {}
        # One thread, so that a write to a slot that was withdrawn ends before the next begins.
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="rows")
        self._listening: asyncio.Task[None] | None = None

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
        params = generation.params
        self._listening = self._listening or asyncio.create_task(self._listen())
        name, caller = uuid4().hex, _Caller(width, send)
        params.extra_args = (params.extra_args or {}) | {CALLER: [*RequestTag(name, width, new)]}
        self._callers[name] = caller
        if self._open:  # the scheduler may be asleep, waiting for embeddings, so wake it
            self._socket.send_json(None)
        try:
            yield
        finally:
            del self._callers[name]
            self._started.discard(name)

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

    async def _announce(self, ticket: int, writing: "asyncio.Future[Any]") -> None:
        await writing
        await self._socket.send_json(ticket)

    async def _listen(self) -> None:
        while True:
            orders = StepDecisions(*await self._socket.recv_json())
            self._started.update(self._callers.keys() & orders.started)
            for ticket in orders.withdrawn:
                self._open.pop(ticket, None)
            for ticket, name, key, runs in orders.fills:
                # If the caller has left, the scheduler will soon ask another caller.
                if caller := self._callers.get(name):
                    self._open[ticket] = caller, runs
                    caller.send(EmbeddingRequest(ticket, key))
            for name, seconds in orders.waits:
                if caller := self._callers.get(name):
                    caller.send(EmbeddingWait(seconds))

    async def close(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
        self._socket.close()
        await asyncio.to_thread(self._free)

    def _free(self) -> None:
        Path(self.address.removeprefix("ipc://")).unlink(missing_ok=True)
        self._writer.shutdown()
        self.region.close()
