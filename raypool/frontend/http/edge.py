"""What a listener does around the routes, as Serve's proxy does under `serve deploy`.

It names each request, cancels one whose client has left, and answers the proxy's two routes.
"""

import asyncio
from uuid import uuid4

from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ID = b"x-request-id"
_OWN: dict[str, ASGIApp] = {
    "/-/healthz": PlainTextResponse("success"),
    "/-/routes": JSONResponse({"/": "raypool"}),
}


class Edge:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if (id := dict(scope["headers"]).get(_ID)) is None:
            scope["headers"].append((_ID, id := str(uuid4()).encode()))
        await _Exchange(receive, send, id).run(_OWN.get(scope["path"], self._app), scope)


class _Exchange:
    def __init__(self, receive: Receive, send: Send, id: bytes) -> None:
        self._receive, self._send, self._id = receive, send, id
        self._limit = asyncio.timeout(None)
        self._watching: asyncio.Task[Message] | None = None
        self._is_over = False

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            async with self._limit:
                await app(scope, self.receive, self.send)
        except TimeoutError:
            if not self._limit.expired():
                raise
        finally:
            self._is_over = True
            if self._watching is not None:
                self._watching.cancel()

    async def receive(self) -> Message:
        if self._watching is not None:
            return await asyncio.shield(self._watching)
        message = await self._next()
        if not message.get("more_body"):  # all that can follow is that the client has left
            self._watching = asyncio.create_task(self._next())
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            others = (header for header in message["headers"] if header[0] != _ID)
            message["headers"] = [*others, (_ID, self._id)]
        elif not message.get("more_body"):
            self._is_over = True
        await self._send(message)

    async def _next(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._is_over:
            self._limit.reschedule(0)
            await asyncio.Event().wait()  # until that has cancelled the request
        return message
