"""The request that is being served: its state, and its OpenTelemetry spans."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opentelemetry import propagate, trace
from starlette.datastructures import Headers

from raypool.errors import RaypoolError
from raypool.media.limits import Allowance
from raypool.protocol.media import Need, Part, Purpose, Reuse
from raypool.results import Trace
from raypool.vllm_compat.errors import PoolError

if TYPE_CHECKING:
    from raypool.frontend.media import RequestMedia

_tracer = trace.get_tracer("raypool")


@dataclass
class RequestContext:
    """One request's state. vLLM's handlers pass nothing of ours from one seam to the other."""

    api_key: str | None = None
    """The one that the server accepted, if it asks for any."""
    began_s: float = field(default_factory=time.monotonic)
    trace: Trace = field(default_factory=Trace)
    held: dict[str, Part] = field(default_factory=dict)
    """The images that were taken out of its body before vLLM read it, by their stubs' URLs."""
    need: Need = "layout"
    """A render's answer needs more: the processor's tensors, or a pool that can serve its keys."""
    purpose: Purpose = "encode"
    images: "list[RequestMedia]" = field(default_factory=list)
    """Those of each prompt that it has rendered."""
    allowance: Allowance | None = None
    """One for all its prompts."""
    reuse: Counter[Reuse] = field(default_factory=Counter)
    engine: int | None = None
    """The one that runs all its prompts, so that the request can crash no other."""
    choosing_engine: asyncio.Lock = field(default_factory=asyncio.Lock)
    confined_to: int | None = None
    """An engine that it may have crashed."""
    has_output: bool = False
    failure: RaypoolError | None = None
    """The first error of a seam's. What vLLM's handlers make of it keeps only the status."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed once the response has been sent."""


_current: ContextVar[RequestContext] = ContextVar("request")
current_request = _current.get
addressed_engine: ContextVar[int | None] = ContextVar("addressed_engine", default=None)
"""The one that the URL names, as in /engines/1/pause."""


@contextmanager
def new_request(api_key: str | None = None) -> Iterator[RequestContext]:
    """Within this block, and in the tasks that it starts, this is the current request."""
    token = _current.set(request := RequestContext(api_key))
    try:
        with request.cleanup:
            yield request
    finally:
        _current.reset(token)


@contextmanager
def reported() -> Iterator[None]:
    """Around a seam's work: note its error, and raise that in the form that vLLM understands."""
    try:
        yield
    except RaypoolError as error:
        if request := current_request(None):  # a GET has none
            request.failure = request.failure or error
        raise PoolError(error) from None


def request_span(scope: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """A span in the trace that the client's headers name. It is free without a tracer provider."""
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
