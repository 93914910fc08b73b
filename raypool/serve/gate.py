"""Around every POST: its context, admission by bytes, the drain, Server-Timing and the count."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raypool.config import ServerConfig
from raypool.errors import OverloadedError, RaypoolError, UnavailableError
from raypool.frontend.link import Link
from raypool.serve.replies import error_response
from raypool.types import Trace
from raypool.vllm_ext.openai.context import new_request

_TEXT_BYTES = 1 << 20
"""A quarter of a million tokens."""


class Gate:
    def __init__(self, app: ASGIApp, link: Link, config: ServerConfig) -> None:
        self._app, self._link, self._config = app, link, config
        self._pending_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        with new_request(scope.get("api_key")) as request:
            await self._post(scope, receive, send, request.trace)

    async def _post(self, scope: Scope, receive: Receive, send: Send, trace: Trace) -> None:
        declared = min(
            int(Headers(scope=scope).get("content-length") or 0), self._config.max_body_size
        )
        held = received = 0

        def hold(nbytes: int) -> None:
            nonlocal held
            self._pending_bytes, held = self._pending_bytes + nbytes - held, nbytes

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            hold(max(declared, received := received + len(message.get("body", b""))))
            return message

        async def annotated(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._link.events.count("responses", str(message["status"]))
                if timings := [f"{name};dur={s * 1000:.1f}" for name, s in trace.seconds.items()]:
                    MutableHeaders(scope=message).append("Server-Timing", ", ".join(timings))
            await send(message)

        if refusal := self._refusal(scope, declared):
            return await error_response(scope, refusal)(scope, receive, annotated)
        self._link.in_flight += 1
        hold(declared)
        try:
            await self._app(scope, counted, annotated)
        finally:
            self._link.in_flight -= 1
            hold(0)

    def _refusal(self, scope: Scope, declared: int) -> RaypoolError | None:
        if self._link.roster.draining:
            return UnavailableError("the server is shutting down")
        # Small bodies, such as those of text requests, always get in.
        is_small = "transfer-encoding" not in Headers(scope=scope) and declared < _TEXT_BYTES
        if not is_small and self._pending_bytes >= (limit := self._config.max_pending_size):
            cause = (
                f"the requests being served hold server.max_pending_size ({limit.human_readable()})"
            )
            return OverloadedError(f"{cause}; try later")
        return None
