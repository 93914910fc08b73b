"""The light client of a running pool. It imports neither vLLM nor torch."""

import asyncio
import os
import stat
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, aclosing
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from raypool.base_client import BaseClient, listed_items
from raypool.errors import BadRequestError
from raypool.frontend.gateway_link import GatewayLink
from raypool.frontend.remote_calls import Messages, RemoteCalls
from raypool.protocol.media import Kind
from raypool.results import EncodedImage, Generated
from raypool.supervisor import cluster

if TYPE_CHECKING:
    from raypool.chat_results import Answer, ChatCompletionChunk

T = TypeVar("T")
WAIT_S = 600
_MAX_FILE_BYTES = 2 << 30
"""The client reads no larger file. The pool's own limits are lower by default."""
_connecting = threading.Lock()


class Client(BaseClient):
    """Calls the pool of this name on a Ray cluster. It can be pickled, and shared by threads.

    with Client() as client:
        answer = client.chat(messages, max_tokens=64)
    """

    def __init__(
        self, name: str = "default", *, address: str | None = None, wait_s: float = WAIT_S
    ) -> None:
        """Raises if no such pool runs. If the pool ends later, calls wait `wait_s` for the next."""
        self.__setstate__((name, address, wait_s))
        self._running_loop()
        try:
            cluster.find(name)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> tuple[str, str | None, float]:
        return self.name, self._address, self._wait_s

    def __setstate__(self, state: tuple[str, str | None, float]) -> None:
        """A copy connects when it is first called."""
        super().__init__()
        self.name, self._address, self._wait_s = state
        self._link = GatewayLink(self.name, self._wait_s)
        self._is_connected, self._stack = False, ExitStack()

    def close(self) -> None:
        """Fail this client's open calls, and all later ones. The pool keeps running."""
        asyncio.run_coroutine_threadsafe(self._link.close(), _shared_loop()).result()
        self._stack.close()

    def chat(self, messages: Messages, **params: Any) -> "Answer":
        """Answer as /v1/chat/completions does; `params` are that request's other fields.

        An image's `url` may also be a `Path` on this machine, bytes, a PIL image or an array.
        """
        return self._wait(self._call(RemoteCalls.chat, messages, params))

    async def chat_async(self, messages: Messages, **params: Any) -> "Answer":
        return await self._finish(self._call(RemoteCalls.chat, messages, params))

    def stream(self, messages: Messages, **params: Any) -> Iterator["ChatCompletionChunk"]:
        """As `chat`, but yield the answer in chunks. Closing the iterator ends the request."""
        chunks = self._stream(messages, params)
        try:
            while (chunk := self._wait(_next(chunks))) is not None:
                yield chunk
        finally:
            self._drop(chunks)

    async def stream_async(
        self, messages: Messages, **params: Any
    ) -> AsyncGenerator["ChatCompletionChunk", None]:
        chunks = self._stream(messages, params)
        try:
            while (chunk := await self._finish(_next(chunks))) is not None:
                yield chunk
        finally:
            self._drop(chunks)

    def generate(self, chunks: Any, **params: Any) -> Generated:
        """Continue a prompt of token ids and media, as `Pool.generate` does."""
        return self._wait(self._call(RemoteCalls.generate, chunks, params))

    async def generate_async(self, chunks: Any, **params: Any) -> Generated:
        return await self._finish(self._call(RemoteCalls.generate, chunks, params))

    def encode(
        self, images: Any, *, modality: Kind = "image", return_rows: bool = False
    ) -> list[EncodedImage]:
        """Encode items into the cache, as `Pool.encode` does. `rows` is an array of float32."""
        items = listed_items(images)
        return self._wait(self._call(RemoteCalls.encode, items, modality, return_rows))

    async def encode_async(
        self, images: Any, *, modality: Kind = "image", return_rows: bool = False
    ) -> list[EncodedImage]:
        items = listed_items(images)
        return await self._finish(self._call(RemoteCalls.encode, items, modality, return_rows))

    def reset_cache(self) -> None:
        """Clear the pool's cache and the engines' caches. Running requests continue."""
        self._wait(self._link.call(RemoteCalls.reset_cache))

    async def reset_cache_async(self) -> None:
        await self._finish(self._link.call(RemoteCalls.reset_cache))

    def stats(self) -> dict[str, Any]:
        """What `GET /v1/pool` returns."""
        return self._wait(self._link.call(RemoteCalls.stats))

    async def stats_async(self) -> dict[str, Any]:
        return await self._finish(self._link.call(RemoteCalls.stats))

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        with _connecting:
            if not self._is_connected:
                address = self._address or os.environ.get("RAY_ADDRESS") or "auto"
                self._stack.enter_context(cluster.connected(address, lambda _: None))
                self._is_connected = True
            return _shared_loop()

    async def _call_trainer(
        self,
        engine: int | None,
        method: Callable[..., Awaitable[T]],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> T:
        return await self._link.call_once(RemoteCalls.train, engine, method, args, kwargs)

    async def _call(self, method: Callable[..., Awaitable[T]], prompt: Any, *args: Any) -> T:
        prompt, nbytes = await _with_files_read(prompt)
        return await self._link.call(method, prompt, *args, nbytes=nbytes)

    async def _stream(
        self, messages: Messages, params: Mapping[str, Any]
    ) -> AsyncGenerator["ChatCompletionChunk", None]:
        messages, nbytes = await _with_files_read(messages)
        stream = self._link.stream(RemoteCalls.stream, messages, params, nbytes=nbytes)
        async with aclosing(stream):
            async for chunk in stream:
                yield chunk

    def _drop(self, chunks: AsyncGenerator[Any, None]) -> None:
        """End a stream's request, without waiting."""

        async def close() -> None:
            if not chunks.ag_running:  # type: ignore[attr-defined]  # or a cancellation ends it
                await chunks.aclose()

        asyncio.run_coroutine_threadsafe(close(), _shared_loop())


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """One loop serves all of a process's clients, as each task may unpickle a client of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="raypool", daemon=True).start()
    return loop


async def _next(chunks: AsyncGenerator[T, None]) -> T | None:
    return await anext(chunks, None)


async def _with_files_read(prompt: Any) -> tuple[Any, int]:
    """Replace each `Path` with its bytes, as the pool may be on another node.

    Also returns the rough size of the prompt.
    """
    leaves: list[Any] = []
    _mapped(leaves.append, prompt)
    if any(isinstance(leaf, os.PathLike) for leaf in leaves):
        read_once = cache(_read)

        def read_if_path(leaf: Any) -> Any:
            return read_once(Path(leaf)) if isinstance(leaf, os.PathLike) else leaf

        return await _with_files_read(await asyncio.to_thread(_mapped, read_if_path, prompt))
    return prompt, sum({id(s): len(s) for s in leaves if isinstance(s, str | bytes)}.values())


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _mapped(change, each) for name, each in value.items()}
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], int)):  # token ids
        return [*map(partial(_mapped, change), value)]
    return change(value)


def _read(path: Path) -> bytes:
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):  # a pipe would block for ever
            raise BadRequestError(f"{path} is not a regular file")
        if status.st_size > _MAX_FILE_BYTES:
            raise BadRequestError(f"{path} is larger than the 2 GiB that a client sends")
        return path.read_bytes()
    except OSError as error:
        raise BadRequestError(f"cannot read {path}: {error.strerror}") from None
