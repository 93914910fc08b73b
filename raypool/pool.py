"""The Python API, with a front end in the caller's own process."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ray.actor import ActorHandle

from raypool.base_client import BaseClient, listed_items
from raypool.config import Config, ConfigSource
from raypool.errors import UnavailableError
from raypool.frontend.remote_calls import Messages, RemoteCalls
from raypool.protocol.media import Kind
from raypool.results import EncodedImage, Generated, Rendered
from raypool.runtime.calls import background_loop
from raypool.supervisor import cluster

if TYPE_CHECKING:
    from raypool.frontend.frontend import Frontend
    from raypool.frontend.vllm.layer import ChatAnswer

T = TypeVar("T")


class Pool(BaseClient):
    """A running pool. Safe to share between threads and event loops.

    with Pool("HuggingFaceTB/SmolVLM-256M-Instruct") as pool:
        answer = pool.chat(messages, max_tokens=64)
    """

    _is_attached = False
    _reconnecting: "asyncio.Task[None] | None" = None

    def __init__(
        self,
        config: ConfigSource,
        *,
        address: str | None = None,
        progress: cluster.Progress | None = None,
    ) -> None:
        """Start the actors, and return once they serve. Progress goes to stderr by default."""
        loaded, say = Config.load(config), progress or cluster.print_progress()
        self._open(address, say, lambda stack: stack.enter_context(cluster.running(loaded, say)))
        say("The pool is ready")

    @classmethod
    def attach(cls, name: str = "default", *, address: str | None = None) -> Self:
        """Connect to a running pool, and share its cache. `close` leaves that pool running.

        After a redeploy, calls go to the new pool of that name.
        """
        pool = cls.__new__(cls)
        address = address or os.environ.get("RAY_ADDRESS") or "auto"
        pool._is_attached = True
        pool._open(address, lambda _: None, lambda _: cluster.find(name))
        return pool

    def _open(
        self,
        address: str | None,
        progress: cluster.Progress,
        get_supervisor: Callable[[ExitStack], ActorHandle],
    ) -> None:
        BaseClient.__init__(self)
        with ExitStack() as stack:
            stack.enter_context(cluster.connected(address, progress))
            # Importing vLLM takes seconds, which can pass while the actors start.
            threading.Thread(target=import_module, args=["raypool.frontend.frontend"]).start()
            supervisor = get_supervisor(stack)
            from raypool.frontend.frontend import Frontend

            self._loop = stack.enter_context(background_loop())
            self._frontend = self._wait(Frontend.connect(supervisor, waits=True))
            stack.callback(lambda: self._wait(self._frontend.close()))
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Stop the actors. The last pool to close also stops Ray, if a pool started Ray."""
        self._stack.close()

    def chat(self, messages: Messages, **params: Any) -> "ChatAnswer":
        """Answer as /v1/chat/completions does; `params` are that request's other fields.

        An image's `url` may also be a `Path`, bytes, a PIL image or an array, and a file's
        `file_data` a `Path` or bytes. The answer's `trace` tells how long each stage took, and
        which items were cached.
        """
        return self._wait(self._ask(lambda f: f.chat(messages, params)))

    async def chat_async(self, messages: Messages, **params: Any) -> "ChatAnswer":
        return await self._finish(self._ask(lambda f: f.chat(messages, params)))

    def render(self, chunks: Any) -> Rendered:
        """The token ids, spans and processor tensors of a prompt. It needs no tower or engine.

        A chunk is `{"type": "encoded_text", "tokens": ...}`, `{"type": "image", "data": ...}` or
        `{"type": "image_asset_pointer", "location": ...}`. `video` or `audio` may replace `image`.
        """
        return self._wait(self._ask(lambda f: f.render(chunks)))

    async def render_async(self, chunks: Any) -> Rendered:
        return await self._finish(self._ask(lambda f: f.render(chunks)))

    def generate(self, chunks: Any, **params: Any) -> Generated:
        """Continue a prompt given as for `render`. `params` are vLLM's `SamplingParams`.

        `model` may name an adapter.
        """
        return self._wait(self._ask(lambda f: f.generate(chunks, params)))

    async def generate_async(self, chunks: Any, **params: Any) -> Generated:
        return await self._finish(self._ask(lambda f: f.generate(chunks, params)))

    def encode(
        self, images: Any, *, modality: Kind = "image", return_rows: bool = False
    ) -> list[EncodedImage]:
        """Encode one item or a list of items into the cache, and return their keys and layouts.

        With `modality="document"` the items are PDFs, and each page has an entry of its own.
        """
        return self._wait(self._encode(images, modality, return_rows))

    async def encode_async(
        self, images: Any, *, modality: Kind = "image", return_rows: bool = False
    ) -> list[EncodedImage]:
        return await self._finish(self._encode(images, modality, return_rows))

    def reset_cache(self) -> None:
        """Clear the pool's cache and the engines' caches. Running requests continue."""
        self._wait(self._ask(lambda f: f.reset_cache()))

    async def reset_cache_async(self) -> None:
        await self._finish(self._ask(lambda f: f.reset_cache()))

    def stats(self) -> dict[str, Any]:
        """What `GET /v1/pool` returns."""
        return dict(self._wait(self._ask(lambda f: f.stats())))

    async def stats_async(self) -> dict[str, Any]:
        return dict(await self._finish(self._ask(lambda f: f.stats())))

    async def _encode(self, given: Any, modality: Kind, with_rows: bool) -> list[EncodedImage]:
        sources = {modality: listed_items(given)}
        return await self._ask(lambda f: f.encode(sources, with_rows))

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    async def _call(self, method: Callable[..., Awaitable[T]], prompt: Any, *args: Any) -> T:
        return await self._ask(lambda f: method(RemoteCalls(f), prompt, *args))

    async def _call_trainer(
        self,
        engine: int | None,
        method: Callable[..., Awaitable[T]],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> T:
        await self._has_moved(self._frontend)  # beforehand, as a trainer's call is never repeated
        return await method(self._frontend.trainer(engine), *args, **kwargs)

    async def _ask(self, request: Callable[["Frontend"], Awaitable[T]]) -> T:
        """Make a request, and make it again if its pool has been replaced meanwhile."""
        while True:
            try:
                return await request(frontend := self._frontend)
            except UnavailableError:
                if not await self._has_moved(frontend):
                    raise

    async def _has_moved(self, old: "Frontend") -> bool:
        """Whether this front end's pool has ended. If so, wait for the next and connect to it."""
        if not self._is_attached:
            return False
        if self._frontend is old:
            if self._reconnecting is None or self._reconnecting.done():  # callers share one wait
                self._reconnecting = asyncio.create_task(self._reconnect(old))
            await asyncio.shield(self._reconnecting)
        return self._frontend is not old

    async def _reconnect(self, old: "Frontend") -> None:
        if not await cluster.is_serving(old.pool.supervisor):
            wait_s = old.config.recovery.wait_timeout_s
            supervisor = await cluster.find_serving(old.config.name, wait_s)
            self._frontend = await type(old).connect(supervisor, waits=True)
            await old.close()
