"""The API key. Unlike vLLM's, it guards every route but /health."""

import base64
import contextlib
import secrets
from collections.abc import Sequence

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from raypool.serve.replies import error_response


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            return await self._app(scope, receive, send)
        refusal = error_response(401, "send a valid API key, as `Authorization: Bearer KEY`")
        refusal.headers["WWW-Authenticate"] = (
            'Basic realm="raypool"' if _is_page(scope) else "Bearer"
        )
        await refusal(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        # A browser sends no key with its preflight, which the CORS middleware answers.
        is_preflight = scope.get("method") == "OPTIONS" and all(
            name in headers for name in ("origin", "access-control-request-method")
        )
        if is_preflight or get_route_path(scope) == "/health":
            return True
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() == b"basic" and _is_page(scope):  # a browser asks for it as a password
            with contextlib.suppress(ValueError):
                scheme, given = b"bearer", base64.b64decode(given).partition(b":")[2]
        return scheme.lower() == b"bearer" and any(
            secrets.compare_digest(given, key) for key in self._keys
        )


def _is_page(scope: Scope) -> bool:
    return scope.get("method") == "GET" and get_route_path(scope) == "/"
