"""Exchanges between two processes of one machine, over a Unix socket in place of Ray's calls.

An engine answers each front end at every step, and those Ray calls are a quarter of a token's cost.
Object refs must not travel here, as Ray would lose count of them.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from contextvars import Context
from itertools import count
from typing import Any
from uuid import uuid4

from ray.exceptions import RayError

from raypool.errors import DiedError, as_raypool_error
from raypool.runtime.fork_client import is_same_user

_LENGTH = struct.Struct("Q")


class WireServer:
    """The actor's end of the socket. Its address is abstract, so it leaves no file behind."""

    def __init__(
        self, answer: Callable[..., Awaitable[Any]], on_closed: Callable[[Any], object] = bool
    ) -> None:
        """A call's first argument names its caller. `on_closed` gets that name on disconnection."""
        self.address, self._answer = f"\0raypool-{uuid4().hex}", answer
        self._on_closed = on_closed
        self._answering: set[asyncio.Task[None]] = set()
        listening = socket.create_server(self.address, family=socket.AF_UNIX)
        self._server = asyncio.create_task(asyncio.start_unix_server(self._serve, sock=listening))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        callers = set()
        with closing(writer):
            async for number, args in _frames(reader, writer):
                callers.add(args[0])
                self._answering.add(task := asyncio.create_task(self._reply(writer, number, args)))
                task.add_done_callback(self._answering.discard)
        for caller in callers:
            # Defer this until the calls that were just read have begun.
            asyncio.get_running_loop().call_soon(self._on_closed, caller)

    async def _reply(self, writer: asyncio.StreamWriter, number: int, args: Any) -> None:
        try:
            frame = _frame(number, await self._answer(*args))
        except Exception as error:
            frame = _frame(number, as_raypool_error(error))
        if not writer.is_closing():
            writer.write(frame)


class Wire:
    """The caller's end of the socket. It never opens if the actor is on another machine."""

    def __init__(
        self,
        address: Awaitable[str],
        role: str,
        on_open: Callable[[], object] = bool,
        on_elsewhere: Callable[[], object] = bool,
    ) -> None:
        self._on_open, self._on_elsewhere = on_open, on_elsewhere
        self._writer: asyncio.StreamWriter | None = None
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = count()
        self._found_nobody = False
        self._reading = asyncio.create_task(self._read(address, role), context=Context())

    @property
    def is_open(self) -> bool:
        return self._writer is not None and not self._writer.is_closing()

    @property
    def has_ended(self) -> bool:
        """Whether the actor's process is known to be gone."""
        return self._found_nobody or (self._writer is not None and self._writer.is_closing())

    def ask(self, *args: Any) -> Awaitable[Any]:
        assert self._writer is not None
        self._writer.write(_frame(number := next(self._numbers), args))
        self._replies[number] = reply = asyncio.get_running_loop().create_future()
        return reply

    def close(self) -> None:
        self._reading.cancel()

    async def _read(self, address: Awaitable[str], role: str) -> None:
        try:
            connection = _connect(await address)
        except RayError:
            self._found_nobody = True
            return
        except OSError:
            self._on_elsewhere()
            return
        reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        try:
            self._on_open()
            async for number, value in _frames(reader, self._writer):
                _settle(self._replies.pop(number), value)
        finally:
            self._writer.close()
            for reply in self._replies.values():
                _settle(reply, DiedError(f"the {role} is unavailable: its process ended"))


def _connect(address: str) -> socket.socket:
    """Connect with a plain socket, because uvloop's own connect fails on an abstract address."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(address)
        return connection.dup()


def _settle(reply: asyncio.Future[Any], value: Any) -> None:
    if not reply.cancelled():
        (reply.set_exception if isinstance(value, Exception) else reply.set_result)(value)


def _frame(number: int, value: Any) -> bytes:
    pickled = pickle.dumps((number, value), pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(pickled)) + pickled


async def _frames(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> AsyncIterator[Any]:
    """Yield each message. Nothing is read from another user's process, as a pickle can run code."""
    if not is_same_user(writer.get_extra_info("socket")):
        return
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            yield pickle.loads(await reader.readexactly(length))
