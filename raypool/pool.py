"""The Python API."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from ray.actor import ActorHandle

from raypool.config import Config, ConfigSource
from raypool.errors import BadRequestError, UnavailableError
from raypool.frontend.training import TrainerClient
from raypool.protocol.media import Kind
from raypool.results import EncodedImage, Generated, Rendered
from raypool.supervisor import cluster

if TYPE_CHECKING:
    from raypool.frontend.vllm.layer import ChatAnswer

Messages = Sequence[Mapping[str, Any]]

P = ParamSpec("P")
T = TypeVar("T")


def _both(
    method: Callable[Concatenate[TrainerClient, P], Coroutine[None, None, T]],
) -> tuple[
    Callable[Concatenate["TrainerCalls", P], T],
    Callable[Concatenate["TrainerCalls", P], Coroutine[Any, Any, T]],
]:
    """Make a blocking and an async method of `TrainerCalls` from a method of `TrainerClient`."""

    @wraps(method)
    def waiting(self: "TrainerCalls", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._wait(method(self._trainer, *args, **kwargs))

    @wraps(method)
    async def awaiting(self: "TrainerCalls", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._submit(method(self._trainer, *args, **kwargs)))

    return waiting, awaiting


class TrainerCalls:
    """A trainer's calls to all of a pool's engines, or to one engine.

    It can serve as the client of vLLM's trainer engines.
    """

    def __init__(self, trainer: TrainerClient, loop: asyncio.AbstractEventLoop) -> None:
        self._trainer, self._loop = trainer, loop

    pause, pause_async = _both(TrainerClient.pause)
    resume, resume_async = _both(TrainerClient.resume)
    is_paused, is_paused_async = _both(TrainerClient.is_paused)
    is_sleeping, is_sleeping_async = _both(TrainerClient.is_paused)
    sleep, sleep_async = _both(TrainerClient.sleep)
    wake_up, wake_up_async = _both(TrainerClient.wake_up)
    release_kv_cache_memory, release_kv_cache_memory_async = _both(
        TrainerClient.release_kv_cache_memory
    )
    get_world_size, get_world_size_async = _both(TrainerClient.get_world_size)
    collective_rpc, collective_rpc_async = _both(TrainerClient.collective_rpc)
    init_weight_transfer_engine, init_weight_transfer_engine_async = _both(
        TrainerClient.init_weight_transfer_engine
    )
    shutdown_weight_transfer_engine, shutdown_weight_transfer_engine_async = _both(
        TrainerClient.shutdown_weight_transfer_engine
    )
    start_weight_update, start_weight_update_async = _both(TrainerClient.start_weight_update)
    start_draft_weight_update, start_draft_weight_update_async = _both(
        TrainerClient.start_draft_weight_update
    )
    update_weights, update_weights_async = _both(TrainerClient.update_weights)
    finish_weight_update, finish_weight_update_async = _both(TrainerClient.finish_weight_update)
    get_weight_version, get_weight_version_async = _both(TrainerClient.get_weight_version)
    update_weight_version, update_weight_version_async = _both(TrainerClient.update_weight_version)
    reset_prefix_cache, reset_prefix_cache_async = _both(TrainerClient.reset_prefix_cache)
    reset_mm_cache, reset_mm_cache_async = _both(TrainerClient.reset_mm_cache)
    reset_encoder_cache, reset_encoder_cache_async = _both(TrainerClient.reset_encoder_cache)
    load_lora_adapter, load_lora_adapter_async = _both(TrainerClient.load_lora_adapter)
    unload_lora_adapter, unload_lora_adapter_async = _both(TrainerClient.unload_lora_adapter)

    def _submit(self, work: Coroutine[None, None, T]) -> Future[T]:
        if self._loop.is_closed():
            work.close()
            raise UnavailableError("the pool is closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, work: Coroutine[None, None, T]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this frees the request's work


class Pool(TrainerCalls):
    """A running pool. Safe to share between threads and event loops.

    with Pool("HuggingFaceTB/SmolVLM-256M-Instruct") as pool:
        answer = pool.chat(messages, max_tokens=64)
    """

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
        """Connect to a running pool, and share its cache. `close` leaves that pool running."""
        pool = cls.__new__(cls)
        address = address or os.environ.get("RAY_ADDRESS") or "auto"
        pool._open(address, lambda _: None, lambda _: cluster.find(name))
        return pool

    def _open(
        self,
        address: str | None,
        progress: cluster.Progress,
        get_supervisor: Callable[[ExitStack], ActorHandle],
    ) -> None:
        with ExitStack() as stack:
            stack.enter_context(cluster.connected(address, progress))
            # Importing vLLM takes seconds, which can pass while the actors start.
            threading.Thread(target=import_module, args=["raypool.frontend.frontend"]).start()
            supervisor = get_supervisor(stack)
            from raypool.frontend.frontend import Frontend

            self._loop = stack.enter_context(_background_loop())
            self._frontend = self._wait(Frontend.connect(supervisor, waits=True))
            stack.callback(lambda: self._wait(self._frontend.close()))
            self._trainer = self._frontend.trainer()
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Stop the actors. The last pool to close also stops Ray, if a pool started Ray."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def chat(self, messages: Messages, **params: Any) -> "ChatAnswer":
        """Answer as /v1/chat/completions does; `params` are that request's other fields.

        An image's `url` may also be a `Path`, bytes, a PIL image or an array, and a file's
        `file_data` a `Path` or bytes. The answer's `trace` tells how long each stage took, and
        which items were cached.
        """
        return self._wait(self._chat(messages, params))

    async def chat_async(self, messages: Messages, **params: Any) -> "ChatAnswer":
        return await asyncio.wrap_future(self._submit(self._chat(messages, params)))

    def render(self, chunks: Any) -> Rendered:
        """The token ids, spans and processor tensors of a prompt. It needs no tower or engine.

        A chunk is `{"type": "encoded_text", "tokens": ...}`, `{"type": "image", "data": ...}` or
        `{"type": "image_asset_pointer", "location": ...}`. `video` or `audio` may replace `image`.
        """
        return self._wait(self._frontend.render(chunks))

    async def render_async(self, chunks: Any) -> Rendered:
        return await asyncio.wrap_future(self._submit(self._frontend.render(chunks)))

    def generate(self, chunks: Any, **params: Any) -> Generated:
        """Continue a prompt given as for `render`. `params` are vLLM's `SamplingParams`.

        `model` may name an adapter.
        """
        return self._wait(self._frontend.generate(chunks, params))

    async def generate_async(self, chunks: Any, **params: Any) -> Generated:
        return await asyncio.wrap_future(self._submit(self._frontend.generate(chunks, params)))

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
        return await asyncio.wrap_future(self._submit(self._encode(images, modality, return_rows)))

    def engine(self, index: int) -> TrainerCalls:
        """A trainer's calls to one engine, whose workers are ranked as in a separate server."""
        return TrainerCalls(self._frontend.trainer(index), self._loop)

    def reset_cache(self) -> None:
        """Clear the pool's cache and the engines' caches. Running requests continue."""
        self._wait(self._frontend.reset_cache())

    async def reset_cache_async(self) -> None:
        await asyncio.wrap_future(self._submit(self._frontend.reset_cache()))

    def stats(self) -> dict[str, Any]:
        """What `GET /v1/pool` returns."""
        return dict(self._wait(self._frontend.stats()))

    async def stats_async(self) -> dict[str, Any]:
        return dict(await asyncio.wrap_future(self._submit(self._frontend.stats())))

    async def _chat(self, messages: Messages, params: dict[str, Any]) -> "ChatAnswer":
        if not isinstance(extra := params.pop("extra_body", None) or {}, Mapping):
            raise BadRequestError("extra_body must be a mapping", param="extra_body")
        params |= extra  # extra_body wins, as in OpenAI's client
        if params.get("stream"):
            raise BadRequestError("Pool.chat returns whole answers; stream over HTTP")
        return await self._frontend.chat(messages, params)

    async def _encode(self, given: Any, modality: Kind, with_rows: bool) -> list[EncodedImage]:
        many = isinstance(given, list | tuple | Iterator)
        return await self._frontend.encode({modality: [*given] if many else [given]}, with_rows)


@contextmanager
def _background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Run an event loop on its own thread. Leaving the block cancels the loop's tasks."""
    started: Future[asyncio.AbstractEventLoop] = Future()
    stop = asyncio.Event()

    async def run() -> None:
        started.set_result(asyncio.get_running_loop())
        await stop.wait()

    thread = threading.Thread(target=asyncio.run, args=[run()], name="raypool", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        started.result().call_soon_threadsafe(stop.set)
        thread.join()
