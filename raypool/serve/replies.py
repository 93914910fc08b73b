"""JSON in and errors out, the same on every route."""

import asyncio
import json
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from pydantic import ByteSize

from raypool.errors import BadRequestError, OverloadedError, RaypoolError
from raypool.types import SMALL_BYTES


async def json_body(request: Request, limit: ByteSize) -> dict[str, Any]:
    # As in vLLM. A web page can post any other type to localhost without asking first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise BadRequestError("the Content-Type must be application/json")
    too_large = RaypoolError(
        f"the body is larger than server.max_body_size ({limit.human_readable()})", status=413
    )
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large
        chunks.append(chunk)
    return _parse(chunks) if size < SMALL_BYTES else await asyncio.to_thread(_parse, chunks)


def _parse(chunks: list[bytes]) -> dict[str, Any]:
    try:
        body = json.loads(b"".join(chunks))
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise BadRequestError("the body must be a JSON object")
    return body


def error_response(status: int, message: str, param: str | None = None) -> Response:
    """In OpenAI's shape, with vLLM's names for the types."""
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    error = {"message": message, "type": kind, "param": param, "code": status}
    return Response(json.dumps({"error": error}), status, media_type="application/json")


def refusal_response(error: RaypoolError) -> Response:
    response = error_response(error.status, str(error), error.param)
    if isinstance(error, OverloadedError):
        response.headers["Retry-After"] = str(error.retry_after_s)
    return response
