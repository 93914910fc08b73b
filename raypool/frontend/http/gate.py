"""The middleware that admits each POST request."""

import asyncio
import time
from collections import Counter

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raypool.config import ServerConfig
from raypool.errors import OverloadedError, RaypoolError, UnavailableError
from raypool.frontend.context import (
    RequestContext,
    new_request,
    note_status,
    outside_request,
    request_span,
)
from raypool.frontend.http.counting import CLIENT_CLOSED_REQUEST
from raypool.frontend.http.replies import error_response, request_id
from raypool.frontend.pool_client import PoolClient
from raypool.protocol.media import Reuse

_TEXT_BYTES = 1 << 20
"""A smaller body is never refused for overload. As text, this is about 250,000 tokens."""
_PIECE_BYTES = 1 << 20


class Gate:
    """Middleware that gives each POST its request context, and refuses it in overload or a drain.

    It also adds the response's headers for timing and reuse, and notes failures.
    """

    def __init__(
        self, app: ASGIApp, pool: PoolClient, config: ServerConfig, tells_reuse: bool = False
    ) -> None:
        self._app, self._pool, self._config = app, pool, config
        self._tells_reuse = tells_reuse
        self._pending_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        with new_request(scope.get("api_key")) as request, request_span(scope):
            await self._post(scope, *_outside_request(receive, send), request)

    async def _post(
        self, scope: Scope, receive: Receive, send: Send, request: RequestContext
    ) -> None:
        is_uploading = True

        async def counted() -> Message:
            """Count bytes as they arrive, so that a body that is only announced blocks nobody."""
            nonlocal is_uploading
            if not is_uploading:
                return await receive()
            message = await self._next_piece(receive)
            is_uploading = message.get("more_body", False)
            others = self._pending_bytes - request.body_bytes
            request.body_bytes += (nbytes := len(message.get("body", b"")))
            self._pending_bytes += nbytes
            if refusal := self._overload(request.body_bytes, others):
                raise refusal
            return message

        async def annotated(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._record(scope, message["status"])
                headers, seconds = MutableHeaders(scope=message), request.trace.seconds
                if self._config.has_several_clients:  # other stages reveal what was cached
                    seconds = {name: s for name, s in seconds.items() if name in ("read", "total")}
                if timings := [f"{name};dur={s * 1000:.1f}" for name, s in seconds.items()]:
                    headers.append("Server-Timing", ", ".join(timings))
                if self._tells_reuse and request.has_output:
                    headers.append("X-Raypool-Images", _reuse_header(request.reuse))
            if len(message.get("body", b"")) > _PIECE_BYTES:
                async with self._pool.limited(request.began_s):
                    return await self._send_in_pieces(message, send)
            await send(message)

        if refusal := self._refusal(scope):
            return await error_response(scope, refusal)(scope, receive, annotated)
        self._pool.in_flight += 1
        try:
            await self._app(scope, counted, annotated)
        except ClientDisconnect:
            await Response(status_code=CLIENT_CLOSED_REQUEST)(scope, receive, send)
        finally:
            self._pool.in_flight -= 1
            self._pending_bytes -= request.body_bytes

    def _record(self, scope: Scope, status: int) -> None:
        """Note a status. An error's cause goes only to the log, as it may quote a client."""
        note_status(status)
        if status >= 500:
            detail = f"{scope['path']:.80}, request {request_id(scope)!s:.80}"
            self._pool.events.note(time.time(), f"status {status}", detail)

    async def _next_piece(self, receive: Receive) -> Message:
        try:
            async with self._pool.limited(), asyncio.timeout(self._config.upload_timeout_s):
                return await receive()
        except TimeoutError:
            limit = f"server.upload_timeout_s ({self._config.upload_timeout_s:g})"
            raise RaypoolError(f"no more of the body came within {limit}", status=408) from None

    async def _send_in_pieces(self, message: Message, send: Send) -> None:
        """Send a large body in pieces, or the server would buffer all of it, outside any limit.

        If the client stops reading, this raises `TimeoutError`, which closes the connection.
        """
        body, goes_on = message["body"], message.get("more_body", False)
        for at in range(0, len(body), _PIECE_BYTES):
            end = at + _PIECE_BYTES
            piece = {**message, "body": body[at:end], "more_body": goes_on or end < len(body)}
            async with asyncio.timeout(self._config.upload_timeout_s):
                await send(piece)

    def _refusal(self, scope: Scope) -> RaypoolError | None:
        if self._pool.roster.draining:
            return UnavailableError("the server is shutting down")
        declared = int(Headers(scope=scope).get("content-length") or 0)
        if declared > self._config.max_body_size:  # the route sends a 413, as no retry would help
            return None
        return self._overload(declared, self._pending_bytes)

    def _overload(self, nbytes: int, others: int) -> OverloadedError | None:
        """The error if this body does not fit beside the others.

        A body is always admitted if it, or the sum of the others, is under `_TEXT_BYTES`.
        """
        limit = self._config.max_pending_size
        if min(nbytes, others) < _TEXT_BYTES or nbytes + others <= limit:
            return None
        cause = f"the bodies in flight exceed server.max_pending_size ({limit.human_readable()})"
        return OverloadedError(f"{cause}; try later")


def _outside_request(receive: Receive, send: Send) -> tuple[Receive, Send]:
    """Keep a request from the server's callbacks, or an idle connection would hold its files."""

    async def receiving() -> Message:
        with outside_request():  # the server may resume reading
            return await receive()

    async def sending(message: Message) -> None:
        if message.get("more_body"):
            return await send(message)
        with outside_request():  # the server starts its keep-alive timer
            await send(message)

    return receiving, sending


def _reuse_header(reuse: Counter[Reuse]) -> str:
    cached = reuse["cached"] + reuse["joined"]
    return f"covered={reuse['covered']}, cached={cached}, encoded={reuse['encoded']}"
