"""Middleware for a request's id, its API key, and the engine that its URL addresses."""

import base64
import contextlib
import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import product
from uuid import uuid4

from starlette._utils import get_route_path
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raypool.errors import RaypoolError, error_for
from raypool.frontend.context import addressed_engine
from raypool.frontend.http.replies import error_response

_PROXY_ROUTES: dict[str, ASGIApp] = {
    "/-/healthz": PlainTextResponse("success"),
    "/-/routes": JSONResponse({"/": "raypool"}),
}
_PAGES = ("/", "/docs", "/redoc", "/openapi.json")

_PREFIXED = re.compile(r"/engines/([0-9]{1,6})(/.*)")


class AsBehindServe:
    """Middleware that does for a listener what Ray Serve's proxy does under `serve deploy`.

    It gives each request an id, and answers the proxy's two routes. vLLM's own middleware for ids
    will not do, because the handler and the logs never see an id that it generates.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = MutableHeaders(scope=scope).setdefault("x-request-id", str(uuid4()))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        await _PROXY_ROUTES.get(scope["path"], self._app)(scope, receive, send_with_id)


class RequireKey:
    """Middleware that requires an API key. Unlike vLLM's, it guards every route but /health."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_open(scope):
            return await self._app(scope, receive, send)
        for given, key in product(_credentials(scope), self._keys):
            if secrets.compare_digest(given, key.encode()):
                scope["api_key"] = key
                return await self._app(scope, receive, send)
        cause = "send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        refusal = error_response(scope, RaypoolError(cause, status=401))
        refusal.headers["WWW-Authenticate"] = (
            'Basic realm="raypool"' if _is_page(scope) else "Bearer"
        )
        await refusal(scope, receive, send)


def _is_open(scope: Scope) -> bool:
    # A browser sends no key with its preflight, which the CORS middleware answers.
    is_preflight = scope.get("method") == "OPTIONS" and all(
        name in Headers(scope=scope) for name in ("origin", "access-control-request-method")
    )
    return is_preflight or get_route_path(scope) == "/health"


def _credentials(scope: Scope) -> Iterator[bytes]:
    headers = Headers(scope=scope)
    scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        yield given
    elif scheme.lower() == b"basic" and _is_page(scope):  # a browser sends the key as a password
        with contextlib.suppress(ValueError):
            yield base64.b64decode(given).partition(b":")[2]
    if "x-api-key" in headers:  # as Anthropic's clients send it
        yield headers["x-api-key"].encode("latin-1")


def _is_page(scope: Scope) -> bool:
    path = get_route_path(scope)
    return scope.get("method") == "GET" and (path in _PAGES or path.startswith("/static/"))


class Addressing:
    """Middleware that serves each engine under /engines/N, for trainers that take several URLs."""

    def __init__(self, app: ASGIApp, engines: int) -> None:
        self._app, self._engines = app, engines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = scope["type"] == "http" and _PREFIXED.fullmatch(get_route_path(scope))
        if not found:
            return await self._app(scope, receive, send)
        if (engine := int(found[1])) >= self._engines:
            refusal = error_for(404, f"there is no engine {engine}")
            return await error_response(scope, refusal)(scope, receive, send)
        scope["path"] = scope.get("root_path", "") + found[2]
        token = addressed_engine.set(engine)
        try:
            await self._app(scope, receive, send)
        finally:
            addressed_engine.reset(token)
