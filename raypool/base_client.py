"""What `Pool` and `Client` share: a trainer's calls, a pooling model's, and their event loop."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from raypool.errors import UnavailableError
from raypool.frontend.remote_calls import RemoteCalls
from raypool.frontend.training import TrainerClient
from raypool.results import Pooled, Ranking, Scores
from raypool.storage.model_files import local_or_hub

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
        return self._client._wait(self._train(method, *args, **kwargs))

    @wraps(method)
    async def awaiting(self: "TrainerCalls", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._client._finish(self._train(method, *args, **kwargs))

    return waiting, awaiting


class TrainerCalls:
    """A trainer's calls to all of a pool's engines, or to one engine.

    It can serve as the client of vLLM's trainer engines.
    """

    def __init__(self, client: "BaseClient", engine: int | None) -> None:
        self._client, self._engine = client, engine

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
    unload_lora_adapter, unload_lora_adapter_async = _both(TrainerClient.unload_lora_adapter)

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        load_inplace: bool = False,
        is_3d_lora_weight: bool = False,
    ) -> None:
        """Load an adapter on every engine. A request can then name it as its `model`."""
        flags = load_inplace, is_3d_lora_weight
        self._client._wait(self.load_lora_adapter_async(lora_name, lora_path, *flags))

    async def load_lora_adapter_async(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        load_inplace: bool = False,
        is_3d_lora_weight: bool = False,
    ) -> None:
        # A relative path starts from this process's working folder, and not from the front end's.
        args = lora_name, local_or_hub(os.fspath(lora_path)), load_inplace, is_3d_lora_weight
        await self._client._finish(self._train(TrainerClient.load_lora_adapter, *args))

    async def _train(self, method: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        return await self._client._call_trainer(self._engine, method, args, kwargs)


class BaseClient(TrainerCalls, ABC):
    """Runs calls on an event loop of its own, so that any thread or loop may make them."""

    def __init__(self) -> None:
        super().__init__(self, None)

    def engine(self, index: int) -> TrainerCalls:
        """A trainer's calls to one engine, whose workers are ranked as in a separate server."""
        return TrainerCalls(self, index)

    def embed(self, inputs: Any, **params: Any) -> list[Pooled]:
        """Return a vector for each input, or a vector for each token under late interaction.

        An input is text, a content part, a list of parts, or a list of messages. `params` are the
        other fields of a request to /v1/embeddings.
        """
        return self._wait(self._call(RemoteCalls.embed, listed_items(inputs), params))

    async def embed_async(self, inputs: Any, **params: Any) -> list[Pooled]:
        return await self._finish(self._call(RemoteCalls.embed, listed_items(inputs), params))

    def classify(self, inputs: Any, **params: Any) -> list[Pooled]:
        """Return each label's probability, for each of the inputs that `embed` would take."""
        return self._wait(self._call(RemoteCalls.classify, listed_items(inputs), params))

    async def classify_async(self, inputs: Any, **params: Any) -> list[Pooled]:
        return await self._finish(self._call(RemoteCalls.classify, listed_items(inputs), params))

    def score(self, queries: Any, documents: Any, **params: Any) -> Scores:
        """Score each document against one query, or against its own, as /score does.

        A query or a document is text, a content part, or a list of parts.
        """
        sides = listed_items(queries), listed_items(documents)
        return self._wait(self._call(RemoteCalls.score, sides, params))

    async def score_async(self, queries: Any, documents: Any, **params: Any) -> Scores:
        sides = listed_items(queries), listed_items(documents)
        return await self._finish(self._call(RemoteCalls.score, sides, params))

    def rerank(self, query: Any, documents: Any, **params: Any) -> Ranking:
        """Order the documents by their scores for one query, as /rerank does."""
        sides = query, listed_items(documents)
        return self._wait(self._call(RemoteCalls.rerank, sides, params))

    async def rerank_async(self, query: Any, documents: Any, **params: Any) -> Ranking:
        sides = query, listed_items(documents)
        return await self._finish(self._call(RemoteCalls.rerank, sides, params))

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _running_loop(self) -> asyncio.AbstractEventLoop: ...

    @abstractmethod
    async def _call(self, method: Callable[..., Awaitable[T]], prompt: Any, *args: Any) -> T:
        """Call a method of `RemoteCalls`. `prompt` is its first argument, which has the media."""

    @abstractmethod
    async def _call_trainer(
        self,
        engine: int | None,
        method: Callable[..., Awaitable[T]],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> T: ...

    def _submit(self, work: Coroutine[None, None, T]) -> Future[T]:
        try:
            if (loop := self._running_loop()).is_closed():
                raise UnavailableError("the pool is closed")
        except BaseException:
            work.close()
            raise
        return asyncio.run_coroutine_threadsafe(work, loop)

    def _wait(self, work: Coroutine[None, None, T]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this frees the request's work

    async def _finish(self, work: Coroutine[None, None, T]) -> T:
        return await asyncio.wrap_future(self._submit(work))


def listed_items(given: Any) -> list[Any]:
    """The items of an argument that takes one item or several."""
    return [*given] if isinstance(given, list | tuple | Iterator) else [given]
