"""Each engine as a server of its own, under /engines/N, for trainers that take a list of URLs."""

import re

from starlette._utils import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from raypool.errors import error_for
from raypool.frontend.context import addressed_engine
from raypool.frontend.http.replies import error_response

_PREFIXED = re.compile(r"/engines/([0-9]{1,6})(/.*)")


class Addressing:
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
