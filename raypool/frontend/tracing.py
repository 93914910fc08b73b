"""A request's OpenTelemetry spans. They cost nothing unless the process has a tracer provider."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from opentelemetry import propagate, trace
from starlette.datastructures import Headers

_tracer = trace.get_tracer("raypool")


def request_span(scope: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """In the trace that the client's headers name, if they do."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return nullcontext()
    headers = Headers(raw=scope["headers"])
    attributes = {"url.path": scope["path"], "raypool.request_id": headers.get("x-request-id", "")}
    return _tracer.start_as_current_span(
        "raypool.request", propagate.extract(headers), trace.SpanKind.SERVER, attributes
    )


def note_status(status: int) -> None:
    (span := trace.get_current_span()).set_attribute("http.response.status_code", status)
    if status >= 500:
        span.set_status(trace.StatusCode.ERROR)


def stage_span(stage: str) -> AbstractContextManager[Any]:
    if not trace.get_current_span().is_recording():
        return nullcontext()
    return _tracer.start_as_current_span(f"raypool.{stage}")
