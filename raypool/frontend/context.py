"""The request that is being served: its state, and its OpenTelemetry spans."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opentelemetry import propagate, trace
from starlette.datastructures import Headers

from raypool.errors import BadRequestError, RaypoolError
from raypool.media.limits import Allowance
from raypool.protocol.media import (
    KEEP_IN_CACHE,
    SMALL_BYTES,
    Key,
    KeyedFile,
    Need,
    Part,
    Purpose,
    Reuse,
)
from raypool.results import Trace
from raypool.runtime.garbage import Sweeper
from raypool.vllm_compat.errors import PoolError

if TYPE_CHECKING:
    from raypool.frontend.media import RequestMedia

_tracer = trace.get_tracer("raypool")
_sweeper = Sweeper(max_bytes=128 << 20)


@dataclass(eq=False)
class RequestContext:
    """The state of one request.

    It lives in a context variable, because vLLM's handlers pass none of raypool's objects from the
    renderer to the engine client.
    """

    api_key: str | None = None
    """The key that the server accepted, or `None` if the server requires no key."""
    body_bytes: int = 0
    """How much of an HTTP request's body has arrived."""
    pixel_bytes: int = 0
    """The size of the pixels that were made for the request. Known once `cleanup` has run."""
    began_s: float = field(default_factory=time.monotonic)
    trace: Trace = field(default_factory=Trace)
    held: dict[str, Part] = field(default_factory=dict)
    """The media that was taken out of the body before vLLM read it, by the URL of its stub."""
    documents: Any = None
    """The `documents` of a rerank request as they came, since its response repeats them."""
    files: dict[int, KeyedFile | None] = field(default_factory=dict)
    """The files that were read for all the request's prompts at once, by the `id` of their part."""
    is_admitted: bool = False
    """Whether the pool has admitted all the request's prompts at once, so that none gets a 429."""
    need: Need = "layout"
    """A render request needs more than layouts: `pixels` to return tensors, `rows` for keys."""
    purpose: Purpose = "encode"
    priority: int = 0
    keeps_media: bool = True
    """Whether the pool's caches may keep what it makes of the request's new media."""
    media: "list[RequestMedia]" = field(default_factory=list)
    """The media of each prompt that the request has rendered."""
    media_by_key: "dict[Key, list[RequestMedia]]" = field(default_factory=dict)
    """For each item, those of `media` that have it. A rerank request may have thousands."""
    allowance: Allowance | None = None
    """Applies the media limits to all the request's prompts together."""
    reuse: Counter[Reuse] = field(default_factory=Counter)
    engine: int | None = None
    """The engine that runs all the request's prompts, so that it can crash only one engine."""
    choosing_engine: asyncio.Lock = field(default_factory=asyncio.Lock)
    confined_to: int | None = None
    """The engine that the request may have crashed. The request then runs on no other."""
    has_output: bool = False
    failure: RaypoolError | None = None
    """The first error in the renderer or engine client. vLLM's handlers keep only its status."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed once the response has been sent."""

    def add_media(self, media: "RequestMedia") -> None:
        self.media.append(media)
        for key in media.layouts:
            self.media_by_key.setdefault(key, []).append(media)

    def take_own_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Note the request's fields that concern the pool, and return those for vLLM."""
        self.note_priority(params.get("priority"))
        if not isinstance(keeps := params.get(KEEP_IN_CACHE), bool | None):
            raise BadRequestError(f"{KEEP_IN_CACHE} must be true or false", param=KEEP_IN_CACHE)
        self.keeps_media = keeps is not False
        return {name: value for name, value in params.items() if name != KEEP_IN_CACHE}

    def note_priority(self, *given: Any) -> None:
        """Take the first of these that is a priority, as the media come before vLLM reads it."""
        for value in reversed(given):
            with suppress(TypeError, ValueError, OverflowError):  # vLLM refuses or ignores it
                self.priority = int(value)


_current: ContextVar[RequestContext] = ContextVar("request")
current_request = _current.get
addressed_engine: ContextVar[int | None] = ContextVar("addressed_engine", default=None)
"""The engine that the request's URL names, as in /engines/1/pause."""


@contextmanager
def new_request(api_key: str | None = None) -> Iterator[RequestContext]:
    """Create a request, and make it current within the block and the tasks that it starts."""
    token = _current.set(request := RequestContext(api_key))
    try:
        with request.cleanup:
            yield request
    finally:
        _current.reset(token)
        file_bytes = request.allowance.spent if request.allowance else 0
        if (nbytes := request.body_bytes + file_bytes + request.pixel_bytes) >= SMALL_BYTES:
            _sweeper.expect_freed(request, nbytes)


def outside_request() -> AbstractContextManager[object]:
    """Hide the request from the timers and tasks that start in the block, which would keep it."""
    return new_request()


@contextmanager
def reported() -> Iterator[None]:
    """Record a `RaypoolError` in the current request, and re-raise it as vLLM's kind of error."""
    try:
        yield
    except RaypoolError as error:
        if request := current_request(None):  # a GET has no request context
            request.failure = request.failure or error
        raise PoolError(error) from None


def request_span(scope: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Open a span in the trace that the client's headers name, if there is a tracer provider."""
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


@contextmanager
def timed(request: RequestContext, stage: str, span: str | None = None) -> Iterator[None]:
    """Add the block's time to a stage of the request's trace, and give the block a span."""
    began, seconds = time.perf_counter(), request.trace.seconds
    with stage_span(span or stage):
        yield
    seconds[stage] = seconds.get(stage, 0) + time.perf_counter() - began
