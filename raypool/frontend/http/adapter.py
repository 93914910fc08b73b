"""What stands before each of vLLM's routes, and before raypool's own routes that take JSON.

It reads the body off the event loop and within its limit. It holds a stream back until an engine
has answered, so that every earlier failure keeps its status. It tells vLLM when a client leaves.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeAlias

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Scope

from raypool.errors import RaypoolError
from raypool.frontend.context import RequestContext, current_request
from raypool.frontend.frontend import Frontend
from raypool.frontend.http.replies import json_body, log_failure, require_json
from raypool.vllm_compat.errors import translated
from raypool.vllm_compat.routes import DECISIONS, INVOCATIONS, route_at, why_not_served

Handler: TypeAlias = Callable[[Request], Coroutine[Any, Any, Response]]
Events: TypeAlias = AsyncGenerator[Any, None]
_GRACE_S = 0.1


class AdaptedRoute(APIRoute):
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
            try:
                with translated():
                    response = await _Parsed(http.scope, body).answer(handle)
                    return await _checked(response, request, http)
            finally:
                request.trace.seconds["total"] = time.perf_counter() - began

        return adapted

    def _is_bare(self, http: Request) -> bool:
        """Whether it has no body, and needs none."""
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
        body = frontend.openai.hold_content(self.path, body)
        if "request_id" in body:  # vLLM prefers the header, which every request is given
            http.scope["given_id"] = http.headers.get("x-request-id")
            del MutableHeaders(scope=http.scope)["x-request-id"]
        return body


class _Parsed(Request):
    """A request whose body has been read."""

    def __init__(self, scope: Scope, body: dict[str, Any] | None) -> None:
        super().__init__(scope, self._disconnect)
        self._parsed, self._has_left = body, asyncio.Event()

    async def body(self) -> bytes:
        """FastAPI asks for `json` unless this is empty."""
        return b"" if self._parsed is None else b"{}"

    async def json(self) -> Any:
        return self._parsed or {}

    async def answer(self, handle: Handler) -> Response:
        """A client that leaves has this cancelled. vLLM expects a message.

        Most of its routes answer in a task of their own, which a cancellation would leave running.
        """
        handling = asyncio.create_task(handle(self))
        try:
            return await asyncio.shield(handling)
        except asyncio.CancelledError:
            self._has_left.set()
            asyncio.get_running_loop().call_later(_GRACE_S, handling.cancel)
            raise

    async def _disconnect(self) -> Message:
        await self._has_left.wait()
        return {"type": "http.disconnect"}


async def _checked(response: Response, request: RequestContext, http: Request) -> Response:
    """The response, or the pool's own error where vLLM has put it into other words."""
    if isinstance(response, StreamingResponse) and response.media_type == "text/event-stream":
        events: Any = response.body_iterator
        response.body_iterator = _resumed(await _until_output(events, request), events)
    elif response.status_code >= 400:
        if request.failure:
            raise request.failure
        log_failure(http, response.status_code, bytes(response.body).decode())
    return response


async def _until_output(events: Events, request: RequestContext) -> list[Any]:
    """The events up to the engine's first output. /v1/responses sends two before it asks."""
    early = []
    async for event in events:
        early.append(event)
        if request.has_output or request.failure:
            break
    if request.failure and not request.has_output:
        await events.aclose()
        raise request.failure
    return early


async def _resumed(early: list[Any], rest: Events) -> Events:
    async with aclosing(rest):
        for event in early:
            yield event
        async for event in rest:
            yield event
