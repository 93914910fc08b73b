"""Streams from an actor to its callers, over one ZeroMQ connection for each caller.

An engine has a token for every stream at every step, and a Ray call for each step would be a
quarter of a token's cost. Object refs must not travel here, as Ray would lose count of them.

The messages are pickles, which can run code. So a connection is encrypted with CURVE, and only a
process that has the server's key can open one. A caller gets that key through a Ray call.
"""

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, TypeAlias
from uuid import uuid4

import cloudpickle
import ray
import zmq
import zmq.asyncio
from ray.exceptions import RayError
from zmq.utils.monitor import parse_monitor_message

from raypool.errors import DiedError, LostError, RaypoolError, UnavailableError, as_raypool_error
from raypool.runtime.calls import unwrap

Send: TypeAlias = Callable[[Any], None]
_Message: TypeAlias = tuple[bytes, bool, Any]
"""A stream's number, whether the stream has ended, and then its next value or else its error."""

_CANCEL = b""
_PING_S = 1
FROZEN_S = 60
"""After this long without a sign of life from a caller's process, its streams end."""
_CONNECT_S = _KEEPALIVE_S = 10
_POLL_S = 30
_NEVER_MS = 1 << 30


@dataclass(frozen=True)
class Endpoint:
    """Where a `StreamServer` listens. Whoever has the `key` can run code in the server's actor."""

    node: str
    address: str
    key: bytes = field(repr=False)


class Receiver(Protocol):
    """The caller's end of one stream."""

    def receive(self, value: Any) -> None: ...

    def end(self, error: RaypoolError | None) -> None: ...


class StreamServer:
    """An actor's end. All that its streams send in one turn of the event loop leaves together."""

    def __init__(self, serve: Callable[[Any, Send], Awaitable[None]]) -> None:
        """`serve` runs one stream. It gets the caller's request, and a function to send values."""
        self._serve = serve
        self._running: dict[bytes, dict[bytes, asyncio.Task[None]]] = {}  # by caller and number
        self._unsent = defaultdict[bytes, list[_Message]](list)
        self._has_unsent = asyncio.Event()
        self._socket = _open_socket(zmq.ROUTER)
        self._socket.router_mandatory = True  # sending to a caller that has left raises
        self._socket.heartbeat_ivl = 1000 * _PING_S
        self._socket.heartbeat_timeout = self._socket.tcp_maxrt = int(1000 * FROZEN_S)
        self._endpoint = self._bind(ray.util.get_node_ip_address())
        loops = self._keep_receiving(), self._keep_sending(), self._keep_pinging()
        self._loops = [asyncio.create_task(loop) for loop in loops]

    async def endpoint(self, after_s: float) -> Endpoint:
        """Answer after a delay. A caller keeps such a call open, so that Ray reports a death."""
        await asyncio.sleep(after_s)
        return self._endpoint

    def _bind(self, host: str) -> Endpoint:
        """Listen on every interface, unless the node is on loopback."""
        key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.ipv6 = ":" in host
        interface = f"[{host}]" if host in ("127.0.0.1", "::1") else "*"
        port = self._socket.bind_to_random_port(f"tcp://{interface}")
        address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        return Endpoint(ray.get_runtime_context().get_node_id(), address, key)

    async def _keep_receiving(self) -> None:
        while True:
            caller, number, request = await self._socket.recv_multipart()
            if request == _CANCEL:
                self._cancel(caller, number)
            else:
                task = asyncio.create_task(self._run(caller, number, request))
                self._running.setdefault(caller, {})[number] = task

    async def _run(self, caller: bytes, number: bytes, request: bytes) -> None:
        def send(value: Any, has_ended: bool = False) -> None:
            self._unsent[caller].append((number, has_ended, value))
            self._has_unsent.set()

        failure: RaypoolError | None = UnavailableError("the stream was cancelled in its actor")
        try:
            await self._serve(pickle.loads(request), send)
            failure = None
        except Exception as error:
            failure = as_raypool_error(error)
        finally:
            if self._running.get(caller, {}).pop(number, None):  # otherwise nobody is listening
                send(failure, has_ended=True)

    async def _keep_sending(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            unsent, self._unsent = self._unsent, defaultdict(list)
            for caller, messages in unsent.items():
                try:
                    await self._socket.send_multipart([caller, self._pickled(caller, messages)])
                except zmq.ZMQError:  # the caller has left, and others may wait behind its streams
                    for task in self._running.pop(caller, {}).values():
                        task.cancel()

    def _pickled(self, caller: bytes, messages: list[_Message]) -> bytes:
        """Pickle the messages together, which is cheaper. If that fails, end their streams."""
        try:
            return pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            numbers = {number for number, *_ in messages}
            for number in numbers:
                self._cancel(caller, number)
            return pickle.dumps([(number, True, as_raypool_error(error)) for number in numbers])

    def _cancel(self, caller: bytes, number: bytes) -> None:
        if task := self._running.get(caller, {}).pop(number, None):
            task.cancel()

    async def _keep_pinging(self) -> None:
        """Send to each caller now and then, as only sending shows that a caller has left."""
        while True:
            await asyncio.sleep(_PING_S)
            self._running = {caller: tasks for caller, tasks in self._running.items() if tasks}
            for caller in self._running:
                self._unsent.setdefault(caller, [])
                self._has_unsent.set()


class StreamClient:
    """A caller's connection to one `StreamServer`. It belongs to one event loop.

    It never connects a second time, because streams would go on with a gap.
    """

    def __init__(
        self,
        ask_endpoint: Callable[[float], Awaitable[Endpoint]],
        role: str,
        dumps: Callable[[Any], bytes] = cloudpickle.dumps,
    ) -> None:
        """`ask_endpoint` calls `StreamServer.endpoint` through Ray. `dumps` pickles a request."""
        self._ask_endpoint, self._role, self._dumps = ask_endpoint, role, dumps
        self._receivers: dict[bytes, Receiver] = {}
        self._numbers = count()
        self._has_tried = asyncio.Event()
        self._is_on_this_node = False
        self._refusal: RaypoolError | None = None
        self._socket = _open_socket(zmq.DEALER)
        self._socket.reconnect_ivl = _NEVER_MS  # at -1, a disconnection would drop unread messages
        self._socket.handshake_ivl = 0  # the supervisor decides how long an actor may be frozen
        self._socket.connect_timeout = 1000 * _CONNECT_S
        self._socket.tcp_keepalive = 1
        self._socket.tcp_keepalive_idle = self._socket.tcp_keepalive_intvl = _KEEPALIVE_S
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = self._socket.get_monitor_socket(events, f"inproc://{uuid4().hex}")
        # Use an empty context, or these tasks would keep the first caller's request alive.
        loops = self._watch_connection(), self._watch_actor(), self._keep_receiving()
        self._loops = [asyncio.create_task(loop, context=Context()) for loop in loops]
        for loop in self._loops:
            loop.add_done_callback(self._close_if_failed, context=Context())

    @property
    def is_closed(self) -> bool:
        return self._refusal is not None

    async def connected(self) -> None:
        """Wait until streams can be opened. Raises `LostError` if the actor is already dead."""
        await self._has_tried.wait()
        if self._refusal:
            raise self._refusal

    @contextmanager
    def stream(self, request: Any, receiver: Receiver) -> Iterator[None]:
        """Run a stream, right after `connected`. Leaving the block cancels it in the actor."""
        number = b"%d" % next(self._numbers)
        self._socket.send_multipart([number, self._dumps(request)])
        self._receivers[number] = receiver
        try:
            yield
        finally:
            if self._receivers.pop(number, None):
                self._socket.send_multipart([number, _CANCEL])

    def close(self, error: RaypoolError | None = None) -> None:
        """Fail every open stream, and every later one."""
        if self._socket.closed:
            return
        error = error or UnavailableError("the pool is closed")
        self._refusal = self._refusal or error
        self._has_tried.set()
        while self._receivers:
            self._receivers.popitem()[1].end(error)
        for loop in self._loops:
            loop.cancel()
        self._socket.disable_monitor()  # first, as ZeroMQ would block on a monitor that is closed
        self._monitor.close(0)
        self._socket.close()

    def _close_if_failed(self, loop: asyncio.Task[None]) -> None:
        if not loop.cancelled() and (error := loop.exception()):
            self.close(as_raypool_error(error))

    async def _keep_receiving(self) -> None:
        while True:
            self._deliver(await self._socket.recv())

    def _deliver(self, message: bytes) -> None:
        """This is apart from the loop, whose variables would keep the last request alive."""
        for number, has_ended, value in pickle.loads(message):
            if has_ended and number in self._receivers:
                self._receivers.pop(number).end(value)
            elif receiver := self._receivers.get(number):
                receiver.receive(value)

    async def _watch_connection(self) -> None:
        """Connect, wait until the connection ends, and raise the error for its open streams."""
        await self._connect(await self._ask())
        self._has_tried.set()
        await self._monitor.recv_multipart()
        self._refusal = LostError(f"the connection to the {self._role} has ended")
        await self._ask()  # which raises if the actor has died
        raise self._refusal

    async def _watch_actor(self) -> None:
        """Raise once Ray takes the actor for dead. A node that is cut off closes no connection."""
        while True:
            await self._ask(_POLL_S)

    async def _connect(self, endpoint: Endpoint) -> None:
        self._is_on_this_node = endpoint.node == ray.get_runtime_context().get_node_id()
        self._socket.ipv6 = "[" in endpoint.address
        self._socket.curve_serverkey = endpoint.key
        self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.connect(endpoint.address)
        event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            await self._ask()  # which raises if the actor has died
            raise UnavailableError(
                f"cannot connect to the {self._role} at {endpoint.address}, though Ray reaches it; "
                "allow TCP connections on any port between the cluster's nodes"
            )

    async def _ask(self, after_s: float = 0) -> Endpoint:
        try:
            return await self._ask_endpoint(after_s)
        except RayError as error:
            failure = unwrap(error, self._role)
        self._refusal = LostError(str(failure))  # a later stream cannot have caused the death
        if self._is_on_this_node:  # so the node lives on, though Ray may not know that yet
            failure = DiedError(str(failure), "possible")
        raise failure


def _open_socket(kind: int) -> zmq.asyncio.Socket:
    """Open a socket on which sending never waits, and which closes at once."""
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.hwm = socket.linger = 0
    return socket
