"""The HTTP routes, over a `Frontend`.

Serve cancels a handler when its client leaves, which frees the request's work.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException

from raypool.errors import RaypoolError, describe
from raypool.frontend.path import Frontend
from raypool.serve.auth import RequireKey
from raypool.serve.encode import EncodeRequest, encode_response
from raypool.serve.gate import Gate
from raypool.serve.page import status_page
from raypool.serve.refused import refusal
from raypool.serve.replies import error_response, json_body, refusal_response
from raypool.vllm_ext.openai import rendering
from raypool.vllm_ext.openai.calls import Chat, Completion
from raypool.vllm_ext.openai.generate import Generate
from raypool.vllm_ext.openai.http import apply_vllm_options, to_response

logger = logging.getLogger(__name__)
Body = dict[str, Any]
Handler = Callable[[Body, Request], Awaitable[Any]]


def _json_routes(frontend: Frontend) -> dict[str, Handler]:
    layer = frontend.openai

    def generating(kind: type[Chat | Completion | Generate]) -> Handler:
        return lambda body, http: frontend.generate(kind(layer, body, http), http.scope["trace"])

    async def render(body: Body, http: Request) -> Any:
        rendered = await frontend.render(rendering.Render(layer, body, http))
        return await asyncio.to_thread(to_response, rendered, layer)

    async def tokenize(body: Body, http: Request) -> Any:
        return await frontend.tokenize(rendering.Tokenize(layer, body, http))

    async def encode(body: Body, _: Request) -> Any:
        request = layer.parse(EncodeRequest, body)
        await layer.check_model(request)
        images = await frontend.encode(request.images, request.return_rows)
        return await asyncio.to_thread(lambda: to_response(encode_response(images), layer))

    return {
        "/v1/chat/completions": generating(Chat),
        "/v1/chat/completions/render": render,
        "/v1/chat/completions/derender": partial(rendering.derender_chat, layer),
        "/v1/completions": generating(Completion),
        "/v1/completions/render": partial(rendering.render_completion, layer),
        "/v1/completions/derender": partial(rendering.derender_completion, layer),
        "/inference/v1/generate": generating(Generate),
        "/tokenize": tokenize,
        "/detokenize": partial(rendering.detokenize, layer),
        "/v1/encode": encode,
    }


def build_routes(frontend: Frontend) -> FastAPI:
    app, layer, server = FastAPI(openapi_url=None), frontend.openai, frontend.config.server

    async def serve_json(handle: Handler, http: Request) -> Response:
        began, body = time.perf_counter(), await json_body(http, server.max_body_size)
        if "request_id" in body:  # vLLM prefers the header, which Serve adds to every request
            http.scope["given_id"] = http.headers.get("x-request-id")
            del MutableHeaders(scope=http.scope)["x-request-id"]
            http = Request(http.scope)
        try:
            return to_response(await handle(body, http), layer)
        finally:
            http.scope["trace"].seconds["total"] = time.perf_counter() - began

    for path, handle in _json_routes(frontend).items():
        app.add_route(path, partial(serve_json, handle), ["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        return to_response(await layer.models(), layer)

    @app.get("/v1/pool")
    async def pool() -> Response:
        return to_response(await frontend.stats(), layer)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await frontend.metrics(), media_type="text/plain; version=0.0.4")

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(status_page(await frontend.stats()))

    @app.post("/v1/pool/reset_cache")
    async def reset_cache() -> Response:
        return to_response({"entries_dropped": await frontend.reset_cache()}, layer)

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health() -> Response:
        if (stats := await frontend.stats())["healthy"]:
            return Response()
        cause = "shutting down" if stats["draining"] else "a role has no actor; see /v1/pool"
        return error_response(503, cause)

    @app.exception_handler(RaypoolError)
    async def refuse(http: Request, error: RaypoolError) -> Response:
        if error.status != 429:  # of which there may be thousands a second
            _log_failure(http, error.status, str(error))
        return refusal_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        if reason := refusal(get_route_path(http.scope)):
            return error_response(501, reason)
        return error_response(error.status_code, error.detail)

    @app.exception_handler(Exception)
    async def fail(http: Request, error: Exception) -> Response:
        _log_failure(http, 500, describe(error))
        return error_response(500, describe(error))

    keys = [key.get_secret_value() for key in server.api_keys]
    app.add_middleware(Gate, link=frontend.link, config=server)
    apply_vllm_options(app, layer, keys)
    if keys:
        app.add_middleware(RequireKey, keys=keys)
    return app


def _log_failure(http: Request, status: int, cause: str) -> None:
    id = http.scope.get("given_id") or http.headers.get("x-request-id")
    logger.warning("Request %r to %r failed with %d: %.500r", id, http.url.path, status, cause)
