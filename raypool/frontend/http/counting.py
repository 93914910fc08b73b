"""Counts and times every HTTP response, for the pool's metrics and for those of stock vLLM."""

import time
from collections.abc import Container

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raypool.protocol.status import Events

CLIENT_CLOSED_REQUEST = 499
"""The status of a response that nobody reads, and that no metric counts."""
_UNTIMED = ("/metrics", "/health", "/load", "/ping", "/version", "/server_info")
"""The routes that stock vLLM leaves out of its HTTP metrics."""


class CountResponses:
    """Middleware that records responses. It comes before the API key's, so that a 401 counts."""

    def __init__(self, app: ASGIApp, events: Events, paths: Container[str]) -> None:
        """`paths` are those of the routes, since a refused request never reaches its route."""
        self._app, self._events, self._paths = app, events, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began_s, status, nbytes = time.perf_counter(), 0, 0

        async def counted(message: Message) -> None:
            nonlocal status, nbytes
            if message["type"] == "http.response.start":
                status = message["status"]
                nbytes = _content_length(Headers(raw=message.get("headers", [])))
                if scope["method"] == "POST" and status != CLIENT_CLOSED_REQUEST:
                    self._events.count("responses", str(status))
            await send(message)

        try:
            await self._app(scope, receive, counted)
        except Exception:  # which becomes a 500 further out
            self._events.count("responses", "500", by=not status and scope["method"] == "POST")
            status = status or 500
            raise
        finally:
            if status not in (0, CLIENT_CLOSED_REQUEST):
                self._record(scope, status, nbytes, time.perf_counter() - began_s)

    def _record(self, scope: Scope, status: int, nbytes: int, seconds: float) -> None:
        path, events, method = get_route_path(scope), self._events, scope["method"]
        # A label is never a client's own text, or clients could make series without end.
        handler = path if path in self._paths else getattr(scope.get("route"), "path", "none")
        if handler not in _UNTIMED:
            events.count("http_requests", method, f"{status // 100}xx", handler)
            events.observe(
                _content_length(Headers(scope=scope)), "http_request_size_bytes", handler
            )
            events.observe(nbytes, "http_response_size_bytes", handler)
            events.observe(seconds, "http_request_duration_highr_seconds")
            events.observe(seconds, "http_request_duration_seconds", method, handler)


def _content_length(headers: Headers) -> int:
    return int(headers.get("content-length", 0))
