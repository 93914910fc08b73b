"""The HTTP routes, over a `Frontend`."""

import asyncio
import json
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from raypool.errors import BadRequestError, RaypoolError, UnavailableError
from raypool.frontend import Frontend
from raypool.types import Trace


def build_routes(frontend: Frontend) -> FastAPI:
    app = FastAPI(title="raypool", openapi_url=None)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        # Serve cancels this handler when its client leaves, which frees the request's work.
        answer = await frontend.chat(await _json_body(request), Trace(), request)
        if isinstance(answer, AsyncGenerator):
            return StreamingResponse(answer, media_type="text/event-stream")
        return JSONResponse(answer.model_dump())

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse(await frontend.openai.models())

    @app.get("/v1/pool")
    async def pool() -> Response:
        return JSONResponse(await frontend.stats())

    @app.get("/health")
    async def health() -> Response:
        if not (await frontend.stats())["healthy"]:
            raise UnavailableError("an actor is down; GET /v1/pool shows which")
        return Response()

    @app.exception_handler(RaypoolError)
    async def refuse(_: Request, error: RaypoolError) -> Response:
        return _error(error.status, str(error), error.param)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        return _error(error.status_code, error.detail)

    return app


async def _json_body(request: Request) -> dict[str, Any]:
    # As in vLLM. A web page can post any other type to localhost without asking first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise BadRequestError("the Content-Type must be application/json")
    try:
        body = await asyncio.to_thread(json.loads, await request.body())
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise BadRequestError("the body must be a JSON object")
    return body


def _error(status: int, message: str, param: str | None = None) -> Response:
    """In OpenAI's shape, with vLLM's names for the types."""
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    error = {"message": message, "type": kind, "param": param, "code": status}
    return Response(json.dumps({"error": error}), status, media_type="application/json")
