"""Sends a call's HTTP requests, blocking or async, so that each call is written only once."""

import asyncio
import base64
import json
import os
import threading
import time
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx

T = TypeVar("T")
_CONNECT_TIMEOUT_S = 30


class PoolError(Exception):
    """The pool refused or failed a call. `status` is `None` if the pool did not answer."""

    def __init__(self, message: str, status: int | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


class Request(NamedTuple):
    """One HTTP request. `body` may hold bytes and paths, which are sent as `data:` URIs."""

    path: str
    body: Mapping[str, Any] | None = None
    query: Mapping[str, Any] | None = None
    method: str = "POST"


Steps = Generator[Request, Any, T]
"""A call. It yields each request, and is sent the response's JSON or thrown its `PoolError`."""


class Transport:
    """A connection pool to one URL. It can be pickled, and shared by threads and event loops."""

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        self.url, self.api_key, self.timeout_s = url, api_key, timeout_s
        self._lock = threading.Lock()
        self._blocking: httpx.Client | None = None
        self._by_loop: dict[asyncio.AbstractEventLoop, httpx.AsyncClient] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Transport, (self.url, self.api_key, self.timeout_s)

    def run(self, steps: Steps[T]) -> T:
        try:
            request = next(steps)
            while True:
                try:
                    answer = self._send(request)
                except PoolError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(answer)
        except StopIteration as end:
            return end.value

    async def run_async(self, steps: Steps[T]) -> T:
        try:
            request = next(steps)
            while True:
                try:
                    answer = await self._send_async(request)
                except PoolError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(answer)
        except StopIteration as end:
            return end.value

    def _send(self, request: Request) -> Any:
        with self._lock:
            http = self._blocking = self._blocking or httpx.Client(**self._options())
        fields, deadline_s = _fields_of(request), time.monotonic() + self.timeout_s
        try:
            while wait_s := _wait_s(response := http.request(**fields), deadline_s):
                time.sleep(wait_s)
        except httpx.TransportError as error:
            raise PoolError(f"no answer from {self.url}: {error!r}") from error
        return _answer_in(response)

    async def _send_async(self, request: Request) -> Any:
        with self._lock:
            self._by_loop = {loop: h for loop, h in self._by_loop.items() if not loop.is_closed()}
            if (loop := asyncio.get_running_loop()) not in self._by_loop:
                self._by_loop[loop] = httpx.AsyncClient(**self._options())
            http = self._by_loop[loop]
        fields = await asyncio.to_thread(_fields_of, request)
        deadline_s = time.monotonic() + self.timeout_s
        try:
            while wait_s := _wait_s(response := await http.request(**fields), deadline_s):
                await asyncio.sleep(wait_s)
        except httpx.TransportError as error:
            raise PoolError(f"no answer from {self.url}: {error!r}") from error
        return _answer_in(response)

    def _options(self) -> dict[str, Any]:
        return {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            "timeout": httpx.Timeout(self.timeout_s, connect=_CONNECT_TIMEOUT_S),
            # A resume must not queue behind the requests that wait for it.
            "limits": httpx.Limits(max_connections=None),
        }


def _fields_of(request: Request) -> dict[str, Any]:
    fields = {"method": request.method, "url": request.path, "params": request.query}
    if request.body is None:
        return fields
    content = json.dumps(request.body, default=_as_json)
    return {**fields, "content": content, "headers": {"Content-Type": "application/json"}}


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # token ids in an array or a tensor
        return value.tolist()
    if isinstance(value, os.PathLike):
        value = Path(value).read_bytes()
    if not isinstance(value, bytes):
        raise TypeError(f"cannot send a {type(value).__name__}; give a file as bytes or a Path")
    return f"data:;base64,{base64.b64encode(value).decode()}"


def _wait_s(response: httpx.Response, deadline_s: float) -> float:
    """How long to wait before asking a full pool again, or 0 if this response stands."""
    if response.status_code != 429 or time.monotonic() > deadline_s:
        return 0
    asked = response.headers.get("Retry-After", "")
    return max(1, int(asked)) if asked.isdecimal() else 1


def _answer_in(response: httpx.Response) -> Any:
    is_json = response.headers.get("Content-Type", "").startswith("application/json")
    answer = response.json() if is_json else response.text
    if response.is_success:
        return answer
    error = answer.get("error", answer) if isinstance(answer, dict) else answer
    fields = error if isinstance(error, dict) else {}
    raise PoolError(str(fields.get("message", error)), response.status_code, fields.get("param"))
