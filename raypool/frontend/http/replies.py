"""Reads JSON bodies, and writes and logs error responses, in the same way on every route."""

import asyncio
import json
import logging
from typing import Any

from fastapi import Request, Response
from pydantic import ByteSize
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import Scope

from raypool.errors import BadRequestError, OverloadedError, RaypoolError, error_body
from raypool.frontend.vllm.routers import anthropic_error
from raypool.protocol.media import SMALL_BYTES
from raypool.vllm_compat.routes import route_at

logger = logging.getLogger(__name__)


def require_json(request: Request) -> None:
    """Refuse other content types, as vLLM does.

    A web page can post any other type to localhost without a CORS preflight.
    """
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise BadRequestError("the Content-Type must be application/json")


async def json_body(request: Request, limit: ByteSize) -> dict[str, Any]:
    too_large = RaypoolError(
        f"the body is larger than server.max_body_size ({limit.human_readable()})", status=413
    )
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        if len(raw) + len(chunk) > limit:
            raise too_large
        raw += chunk
    return _parse(raw) if len(raw) < SMALL_BYTES else await asyncio.to_thread(_parse, raw)


def _parse(raw: bytearray) -> dict[str, Any]:
    try:
        # A hook in Python lets the event loop run between any two objects, such as two images.
        body = json.loads(raw, object_hook=lambda each: each)
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise BadRequestError("the body must be a JSON object")
    return body


def error_response(scope: Scope, error: RaypoolError) -> Response:
    """Build an error response in the format of the route's API: OpenAI's or Anthropic's."""
    status = error.status
    is_anthropic = route_at(get_route_path(scope)).has_anthropic_errors
    body = anthropic_error(status, str(error)) if is_anthropic else error_body(error)
    response = Response(json.dumps(body), status, media_type="application/json")
    if isinstance(error, OverloadedError):
        response.headers["Retry-After"] = str(error.retry_after_s)
    return response


def request_id(scope: Scope) -> str | None:
    return scope.get("given_id") or Headers(scope=scope).get("x-request-id")


def log_failure(http: Request, status: int, cause: str) -> None:
    if status != 429:  # an overloaded pool may send thousands of these a second
        id = request_id(http.scope)
        logger.warning("Request %r to %r failed with %d: %.500r", id, http.url.path, status, cause)
