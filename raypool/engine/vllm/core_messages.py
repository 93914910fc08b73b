"""What an engine's actor and the connector in vLLM's core and ranks tell each other.

They need sockets of their own, because vLLM's calls into its core cannot reach a connector.
"""

import asyncio
from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

import zmq
import zmq.asyncio
from vllm.pooling_params import PoolingParams
from vllm.utils.network_utils import get_open_zmq_ipc_path

from raypool.protocol.engine import Claim, Runs
from raypool.protocol.media import Key

CALLER = "raypool_caller"
"""The key of the `RequestTag` among a request's extra parameters, which reach the scheduler."""
_DRAIN_MS = 100


class RequestTag(NamedTuple):
    """What the engine's actor attaches to a request, for the connector in vLLM's scheduler.

    `caller` is a unique name for one call of `Engine.generate`. `width` is its embeddings' width.
    """

    caller: str
    width: int
    new: list[Key]
    """The keys of the items that are still being encoded."""
    claims: dict[Key, Claim]
    """The items that the engine's own tower may encode. The prompt has their pixels."""


def tag_of(params: Any) -> RequestTag:
    """Return the tag in a request's sampling parameters or pooling parameters."""
    extra = params.extra_kwargs if isinstance(params, PoolingParams) else params.extra_args
    return RequestTag(*extra[CALLER])


def set_tag(params: Any, tag: RequestTag) -> None:
    if isinstance(params, PoolingParams):
        params.extra_kwargs = (params.extra_kwargs or {}) | {CALLER: [*tag]}
    else:
        params.extra_args = (params.extra_args or {}) | {CALLER: [*tag]}


# From the scheduler


class Slots(NamedTuple):
    """One step's changes to the staging region. Each of the `fills` is answered with `Filled`."""

    withdrawn: list[int]
    fills: list[tuple[int, str, Key, Runs]]
    """The new slots, each as its ticket, the caller to ask, the item's key and where to write."""
    waits: list[tuple[str, float]]
    """The callers whose wait for embeddings has ended, each with the wait's length in seconds."""


class Started(NamedTuple):
    """The callers whose requests are in their first step. They are suspects if the core dies."""

    callers: Sequence[str]


class Begun(NamedTuple):
    """The engine's own tower encodes this item in the step that has just been planned."""

    ticket: int
    caller: str
    key: Key
    start: int
    """Where in the outbox the embeddings will be."""


class Busy(NamedTuple):
    """How busy the engine is."""

    prefill_tokens: int = 0
    """The tokens of long prompts that are left to prefill."""
    token_s: float = 0
    short_until_s: float = -inf
    """Until this time on the monotonic clock, a long step would hold somebody up."""


# From a rank


class Saved(NamedTuple):
    """The embeddings of a `Begun` item are in the outbox. This is answered with `Freed`."""

    ticket: int
    is_sound: bool
    """False if the embeddings have the wrong shape, or are not finite."""


# From the actor


class Wake(NamedTuple):
    """A new request is on its way, so the scheduler must not go on sleeping."""


class Filled(NamedTuple):
    """This slot of the staging region has its embeddings."""

    ticket: int


class Freed(NamedTuple):
    """The embeddings with this ticket have left the outbox."""

    ticket: int


class Withdrawn(NamedTuple):
    """The item has moved to an encoder, so the engine's own tower must not begin it."""

    key: Key
    claim: Claim


Message: TypeAlias = Slots | Started | Begun | Saved | Busy | Wake | Filled | Freed | Withdrawn
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


def open_socket(context: Any) -> Any:
    """Open one end of the socket. Sending never blocks."""
    socket = context.socket(zmq.PAIR)
    socket.hwm = socket.linger = 0
    return socket


def send(socket: Any, message: Message) -> None:
    socket.send_json([type(message).__name__, *message])


def parse(words: list[Any]) -> Message:
    return _KINDS[words[0]](*words[1:])


def rank_address(address: str) -> str:
    """Where a rank connects, given the scheduler's address. It is no longer than that one."""
    return address[:-1] + "R"


class CoreSocket:
    """The actor's end of the sockets. It hands each message that arrives to the `listeners`."""

    def __init__(self) -> None:
        self.address = get_open_zmq_ipc_path()
        self.listeners: list[Callable[[Message], None]] = []
        self._sockets = {}
        for address in (self.address, rank_address(self.address)):
            self._sockets[address] = open_socket(zmq.asyncio.Context.instance())
            self._sockets[address].bind(address)
        self._listening: list[asyncio.Task[None]] = []

    def listen(self) -> None:
        """Begin to receive, on the running event loop."""
        self._listening = [asyncio.create_task(self._receive(s)) for s in self._sockets.values()]

    def send(self, message: Message) -> None:
        """Send a message to the scheduler."""
        if not (socket := self._sockets[self.address]).closed:
            send(socket, message)

    async def _receive(self, socket: Any) -> None:
        while True:
            # An awaited `recv` would hold a message for some turns of the loop, unseen by `drain`.
            await socket.poll()
            self._hand_out(socket, wait_ms=0)

    def drain(self) -> None:
        """Block until the scheduler's last messages are in. News of its death can overtake them."""
        if not (socket := self._sockets[self.address]).closed:
            self._hand_out(socket, _DRAIN_MS)

    def _hand_out(self, socket: Any, wait_ms: int) -> None:
        """Give each message to the listeners, until none has come for `wait_ms`."""
        blocking: Any = zmq.Socket.shadow(socket.underlying)
        while blocking.poll(wait_ms):
            message = parse(blocking.recv_json())
            for listener in self.listeners:
                listener(message)

    def close(self) -> None:
        for task in self._listening:
            task.cancel()
        for address, socket in self._sockets.items():
            socket.close()
            Path(address.removeprefix("ipc://")).unlink(missing_ok=True)
