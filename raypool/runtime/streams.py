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
from zmq.utils.monitor import parse_monitor_message

from raypool.errors import DiedError, LostError, RaypoolError, UnavailableError, as_raypool_error
from raypool.runtime.calls import call

Send: TypeAlias = Callable[[Any], None]
_Message: TypeAlias = tuple[bytes, bool, Any]
"""A stream's number, whether the stream has ended, and then its next value or else its error."""

_CANCEL = b""
_PING_S = 1
FROZEN_S = 60
"""After this long without a sign of life from a caller's process, its streams end."""
_UNREACHABLE_S = 20
"""After this long without an answer from the server's machine, a caller disconnects."""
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
        self.endpoint = self._bind(ray.util.get_node_ip_address())
        loops = self._keep_receiving(), self._keep_sending(), self._keep_pinging()
        self._loops = [asyncio.create_task(loop) for loop in loops]

    def _bind(self, host: str) -> Endpoint:
        """Listen as Ray's own workers do: on every interface, unless the node is on loopback."""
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
            if request != _CANCEL:
                task = asyncio.create_task(self._run(caller, number, request))
                self._running.setdefault(caller, {})[number] = task
            elif running := self._running.get(caller, {}).pop(number, None):
                running.cancel()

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
                    await self._socket.send_multipart([caller, _pickled(messages)])
                except zmq.ZMQError:  # the caller has left, and others may wait behind its streams
                    for task in self._running.pop(caller, {}).values():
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

    def __init__(self, ask_endpoint: Callable[[], ray.ObjectRef], role: str) -> None:
        """`ask_endpoint` starts a Ray call to the server's actor, which returns its `Endpoint`."""
        self._ask_endpoint, self._role = ask_endpoint, role
        self._receivers: dict[bytes, Receiver] = {}
        self._numbers = count()
        self._has_tried = asyncio.Event()
        self._refusal: RaypoolError | None = None
        self._socket = _open_socket(zmq.DEALER)
        self._socket.ipv6 = True
        self._socket.reconnect_ivl = _NEVER_MS  # at -1, a disconnection would drop unread messages
        self._socket.handshake_ivl = 0  # the supervisor decides how long an actor may be frozen
        self._socket.connect_timeout = self._socket.tcp_maxrt = 1000 * _UNREACHABLE_S
        self._socket.tcp_keepalive = 1
        self._socket.tcp_keepalive_idle = self._socket.tcp_keepalive_intvl = _UNREACHABLE_S // 4
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = self._socket.get_monitor_socket(events, f"inproc://{uuid4().hex}")
        # Use an empty context, or these tasks would keep the first caller's request alive.
        loops = self._watch(), self._keep_receiving()
        self._loops = [asyncio.create_task(loop, context=Context()) for loop in loops]
        for loop in self._loops:
            loop.add_done_callback(self._close_if_failed)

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
        self._socket.send_multipart([number, cloudpickle.dumps(request)])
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
            for number, has_ended, value in pickle.loads(await self._socket.recv()):
                if has_ended and number in self._receivers:
                    self._receivers.pop(number).end(value)
                elif receiver := self._receivers.get(number):
                    receiver.receive(value)

    async def _watch(self) -> None:
        """Connect, wait until the connection ends, and raise the error for its open streams."""
        endpoint = await self._connect()
        self._has_tried.set()
        await self._monitor.recv_multipart()
        # A stream that comes after this cannot have caused the actor's death.
        self._refusal = LostError(f"the connection to the {self._role} has ended")
        try:
            await call(self._ask_endpoint(), self._role)
        except DiedError as error:
            # Ray may not know yet that the node lives on. This process does, if it runs there too.
            if endpoint.node == ray.get_runtime_context().get_node_id():
                error.blame = "possible"
            raise
        raise self._refusal

    async def _connect(self) -> Endpoint:
        endpoint = await self._living_endpoint()
        self._socket.curve_serverkey = endpoint.key
        self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.connect(endpoint.address)
        event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            await self._living_endpoint()
            raise UnavailableError(
                f"cannot connect to the {self._role} at {endpoint.address}, though Ray reaches it; "
                "allow TCP connections on any port between the cluster's nodes"
            )
        return endpoint

    async def _living_endpoint(self) -> Endpoint:
        try:
            return await call(self._ask_endpoint(), self._role)
        except DiedError as error:
            raise LostError(str(error)) from None


def _open_socket(kind: int) -> zmq.asyncio.Socket:
    """Open a socket on which sending never waits, and which closes at once."""
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.hwm = socket.linger = 0
    return socket


def _pickled(messages: list[_Message]) -> bytes:
    """Pickle the messages together, which is cheaper. If that fails, end their streams."""
    try:
        return pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return pickle.dumps([(number, True, as_raypool_error(error)) for number, *_ in messages])
