"""The HTTP application: vLLM's routes and the pool's own, over a `Frontend`."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel
from ray.actor import ActorHandle
from starlette._utils import get_route_path
from starlette.exceptions import HTTPException

from raypool.errors import RaypoolError, UnavailableError, as_raypool_error
from raypool.frontend.context import addressed_engine
from raypool.frontend.frontend import Frontend
from raypool.frontend.http.adapter import AdaptedRoute
from raypool.frontend.http.counting import CountResponses
from raypool.frontend.http.encode import EncodeRequest, encode_response
from raypool.frontend.http.gate import Gate
from raypool.frontend.http.middleware import Addressing, RequireKey
from raypool.frontend.http.replies import error_response, log_failure
from raypool.frontend.vllm.routers import (
    add_vllm_middleware,
    configure_logging,
    configure_tracing,
    is_dev_mode,
    new_app,
    vllm_routes,
)
from raypool.supervisor.actor import Supervisor
from raypool.supervisor.overview import status_page
from raypool.vllm_compat.routes import ROUTES, why_not_served


class AbortRequest(BaseModel):
    """The body of POST /abort_requests."""

    request_ids: str | list[str] | None = None
    """If this is empty or missing, every request is aborted."""


async def connect_routes(supervisor: ActorHandle) -> FastAPI:
    return await routes_of(await Frontend.connect(supervisor))


async def routes_of(frontend: Frontend) -> FastAPI:
    """Set this process up to serve HTTP, and build the application."""
    configure_logging(frontend.openai)
    configure_tracing(frontend.openai)
    await frontend.pool.ask(Supervisor.log_throughput)
    return build_routes(frontend)


def build_routes(frontend: Frontend) -> FastAPI:
    app, server = new_app(frontend.openai), frontend.config.server
    app.state.frontend = frontend
    for route in vllm_routes(frontend.openai):
        app.router.add_api_route(
            route.path,
            route.endpoint,
            methods=route.methods,
            dependencies=route.dependencies,
            response_model=route.response_model,
            responses=route.responses,
            openapi_extra=route.openapi_extra,
            route_class_override=AdaptedRoute,
        )
    app.include_router(_work_routes(frontend))
    app.include_router(_status_routes(frontend))
    for kind in (RaypoolError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    # The middleware that is added last sees a request first.
    app.add_middleware(
        Gate,
        pool=frontend.pool,
        config=server,
        tells_reuse=frontend.openai.args.enable_prompt_tokens_details,
    )
    add_vllm_middleware(app, frontend.openai)
    if server.api_keys:
        app.add_middleware(RequireKey, keys=[key.get_secret_value() for key in server.api_keys])
    app.add_middleware(CountResponses, events=frontend.pool.events, paths=ROUTES)
    app.add_middleware(Addressing, engines=frontend.engines.count)
    return app


def _work_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter(route_class=AdaptedRoute)

    @router.post("/v1/encode")
    async def encode(request: EncodeRequest) -> Response:
        """Encode media into the cache, and return each item's key and layout."""
        await frontend.openai.adapter(request.model)
        images = await frontend.encode(request.sources, request.return_rows)
        return await asyncio.to_thread(encode_response, images)

    @router.post("/v1/pool/reset_cache")
    async def reset_cache() -> Response:
        """Clear the pool's cache and the engines' caches."""
        return JSONResponse({"entries_dropped": await frontend.reset_cache()})

    if is_dev_mode():

        @router.post("/abort_requests")  # vLLM's route reads the state of only one engine
        async def abort_requests(http: Request) -> Response:
            given = AbortRequest.model_validate(await http.json()).request_ids or None
            ids = [given] if isinstance(given, str) else given
            running = await frontend.engines.abort(ids, addressed_engine.get())
            return JSONResponse({"status": "aborted", "aborted": len(ids) if ids else running})

        @router.get("/get_world_size")
        async def get_world_size(include_dp: bool = True) -> Response:
            size = await frontend.trainer(addressed_engine.get()).get_world_size(include_dp)
            return JSONResponse({"world_size": size})

        @router.get("/server_info")
        async def server_info(config_format: Literal["text", "json"] = "text") -> Response:
            info = await frontend.trainer(addressed_engine.get()).server_info(config_format)
            return Response(info, media_type="application/json")

    return router


def _status_routes(frontend: Frontend) -> APIRouter:
    router, server = APIRouter(), frontend.config.server

    async def require_first_key(http: Request) -> None:
        """The counters would tell one client whether another has sent the same file."""
        if not server.has_several_clients:
            return
        if http.scope["api_key"] != server.api_keys[0].get_secret_value():
            cause = "only the first of the server's API keys may read the pool's counters"
            raise RaypoolError(cause, status=403)

    for_operators = [Depends(require_first_key)]

    @router.get("/v1/pool", dependencies=for_operators)
    async def pool() -> Response:
        return JSONResponse(await frontend.stats())

    @router.get("/load")
    async def load() -> Response:
        return JSONResponse({"server_load": await frontend.load()})

    @router.get("/metrics", dependencies=for_operators)
    async def metrics() -> Response:
        return Response(await frontend.metrics(), media_type="text/plain; version=0.0.4")

    @router.get("/", dependencies=for_operators)
    async def page() -> Response:
        return HTMLResponse(status_page(await frontend.stats()))

    @router.get("/health")
    @router.get("/ping")
    @router.post("/ping")
    async def health(http: Request) -> Response:
        if cause := await frontend.unhealthy_reason():
            return error_response(http.scope, UnavailableError(cause))
        return Response()

    return router


async def _refuse(http: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        failure = as_raypool_error(error)
        log_failure(http, failure.status, str(failure))
    elif reason := why_not_served(get_route_path(http.scope), http.app.state.frontend.openai.task):
        failure = RaypoolError(reason, status=404)
    else:
        failure = RaypoolError(error.detail, status=error.status_code)
    return error_response(http.scope, failure)
