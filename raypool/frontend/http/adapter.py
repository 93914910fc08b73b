"""The wrapper around each of vLLM's routes, and around raypool's own routes that take JSON.

The wrapper parses the body off the event loop, and limits its size. It holds a stream back until an
engine has answered, so that every earlier failure keeps its HTTP status. It also tells vLLM when a
client disconnects.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import Message, Scope

from raypool.errors import RaypoolError
from raypool.frontend.context import RequestContext, current_request
from raypool.frontend.frontend import Frontend
from raypool.frontend.http.replies import json_body, log_failure, require_json
from raypool.frontend.vllm.routers import PRIORITY_HEADER
from raypool.vllm_compat.errors import translated
from raypool.vllm_compat.routes import DECISIONS, INVOCATIONS, route_at, why_not_served

Handler: TypeAlias = Callable[[Request], Coroutine[Any, Any, Response]]
EventStream: TypeAlias = AsyncGenerator[Any, None]
_GRACE_S = 0.1


class AdaptedRoute(APIRoute):
    """A route that reads a POST's body for its handler, and restores the pool's own errors."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()
        route = route_at(self.path)
        takes_json = self.body_field or route.body in ("json", "any type")

        async def adapted(http: Request) -> Response:
            if http.method != "POST":
                with translated():
                    return await handle(http)
            request, began = current_request(), time.perf_counter()
            body = await self._read(http) if takes_json and not self._is_bare(http) else None
            request.began_s = time.monotonic()
            if route.needs_no_tower:
                request.purpose = "describe"

            async def answer(parsed: Request) -> Response:
                with translated():
                    return await _checked(await handle(parsed), request, http)

            try:
                return await unless_client_leaves(http, body, answer)
            finally:
                request.trace.seconds["total"] = time.perf_counter() - began

        return adapted

    def _is_bare(self, http: Request) -> bool:
        """Whether the request has no body, and the route needs none."""
        has_body = int(http.headers.get("content-length") or "transfer-encoding" in http.headers)
        return route_at(self.path).body == "optional" and not has_body

    async def _read(self, http: Request) -> dict[str, Any]:
        frontend: Frontend = http.app.state.frontend
        if route_at(self.path).body != "any type":
            require_json(http)
        body = frontend.openai.screen(await json_body(http, frontend.config.server.max_body_size))
        if self.path == INVOCATIONS and {"state", "questions"} <= body.keys():
            cause = f"this is a request for {DECISIONS}. {why_not_served(DECISIONS)}"
            raise RaypoolError(cause, status=404)
        await frontend.refresh_adapters(body.get("model"))
        body = frontend.openai.hold_content(self.path, current_request().take_own_params(body))
        current_request().note_priority(http.headers.get(PRIORITY_HEADER), body.get("priority"))
        if "request_id" in body:  # vLLM prefers the header, which every request is given
            http.scope["given_id"] = http.headers.get("x-request-id")
            del MutableHeaders(scope=http.scope)["x-request-id"]
        return body


async def unless_client_leaves(
    http: Request, body: dict[str, Any] | None, answer: Handler
) -> Response:
    """Answer a request whose body has been read, or raise `ClientDisconnect` if its client leaves.

    An ASGI server reports a disconnect with a message. Ray Serve also cancels this task.
    """
    parsed = _ParsedRequest(http.scope, body)
    answering = asyncio.create_task(answer(parsed))
    # After a body, the only message that can come is a disconnect.
    leaving = [] if body is None else [asyncio.ensure_future(http.receive())]
    try:
        await asyncio.wait([answering, *leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        for task in leaving:
            task.cancel()
        if not answering.done():
            # Most of vLLM's routes answer in a task of their own, which a cancellation would leave
            # running. They end that task when they get the disconnect message.
            parsed.has_left.set()
            asyncio.get_running_loop().call_later(_GRACE_S, answering.cancel)
            answering.add_done_callback(lambda task: task.cancelled() or task.exception())


class _ParsedRequest(Request):
    """The request that a handler gets, with a body that is already parsed."""

    def __init__(self, scope: Scope, body: dict[str, Any] | None) -> None:
        self._parsed = body
        self.has_left = asyncio.Event()
        # A bound method would form a cycle, which would keep the body until a garbage collection.
        super().__init__(scope, partial(_disconnect, self.has_left))

    async def body(self) -> bytes:
        """A placeholder for the body. FastAPI calls `json` only if the body is not empty."""
        return b"" if self._parsed is None else b"{}"

    async def json(self) -> Any:
        return self._parsed or {}


async def _disconnect(has_left: asyncio.Event) -> Message:
    await has_left.wait()
    return {"type": "http.disconnect"}


async def _checked(response: Response, request: RequestContext, http: Request) -> Response:
    """Return the response, or raise the pool's own error if vLLM has reworded that error."""
    if isinstance(response, StreamingResponse) and response.media_type == "text/event-stream":
        events: Any = response.body_iterator
        response.body_iterator = _resumed(await _until_output(events, request), events)
    elif response.status_code >= 400:
        if request.failure:
            raise request.failure
        log_failure(http, response.status_code, bytes(response.body).decode())
    return response


async def _until_output(events: EventStream, request: RequestContext) -> list[Any]:
    """Collect events until the engine's first output. /v1/responses sends two before that."""
    early = []
    async for event in events:
        early.append(event)
        if request.has_output or request.failure:
            break
    if request.failure and not request.has_output:
        await events.aclose()
        raise request.failure
    return early


async def _resumed(early: list[Any], rest: EventStream) -> EventStream:
    async with aclosing(rest):
        for event in early:
            yield event
        async for event in rest:
            yield event
