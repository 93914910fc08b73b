"""The Serve replica that runs a front end, and answers calls through a deployment's handle."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from logging.handlers import MemoryHandler
from typing import TYPE_CHECKING, Any

from ray.serve.handle import DeploymentHandle

from raypool.base_client import listed_items
from raypool.frontend.remote_calls import Messages, RemoteCalls
from raypool.protocol.media import Kind
from raypool.results import EncodedImage, Generated, Pooled, Ranking, Scores
from raypool.runtime.calls import call
from raypool.runtime.garbage import collect_garbage_less
from raypool.serve.owner import keep_replica_port_on_loopback, pool_of

if TYPE_CHECKING:
    from raypool.chat_results import Answer, ChatCompletionChunk


class PoolReplica:
    """A front end in a Serve replica. Its methods take and return what a `Client`'s do."""

    async def __init__(self, owner: DeploymentHandle) -> None:  # type: ignore[misc]
        collect_garbage_less()
        keep_replica_port_on_loopback()
        # Only the replica needs vLLM, not the process that deploys it.
        with keeping_serves_log():
            from raypool.frontend.frontend import Frontend

            self._frontend = await Frontend.connect(await pool_of(owner))
        self._calls = RemoteCalls(self._frontend)

    async def chat(self, messages: Messages, **params: Any) -> "Answer":
        return await self._calls.chat(messages, params)

    async def stream(
        self, messages: Messages, **params: Any
    ) -> AsyncIterator["ChatCompletionChunk"]:
        """Call this through `handle.options(stream=True)`."""
        async with contextlib.aclosing(self._calls.stream(messages, params)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def generate(self, chunks: Any, **params: Any) -> Generated:
        return await self._calls.generate(chunks, params)

    async def encode(
        self, images: Any, *, modality: Kind = "image", return_rows: bool = False
    ) -> list[EncodedImage]:
        return await self._calls.encode(listed_items(images), modality, return_rows)

    async def embed(self, inputs: Any, **params: Any) -> list[Pooled]:
        return await self._calls.embed(listed_items(inputs), params)

    async def classify(self, inputs: Any, **params: Any) -> list[Pooled]:
        return await self._calls.classify(listed_items(inputs), params)

    async def score(self, queries: Any, documents: Any, **params: Any) -> Scores:
        return await self._calls.score((listed_items(queries), listed_items(documents)), params)

    async def rerank(self, query: Any, documents: Any, **params: Any) -> Ranking:
        return await self._calls.rerank((query, listed_items(documents)), params)

    async def stats(self) -> dict[str, Any]:
        return await self._calls.stats()

    async def check_health(self) -> None:
        """Fail if the pool has been replaced, so that Serve replaces this replica too."""
        await call(self._frontend.pool.supervisor.snapshot.remote(), "supervisor")


@contextlib.contextmanager
def keeping_serves_log() -> Iterator[None]:
    """Reconnect Serve's log buffer to its file, after vLLM's `dictConfig` closes every handler.

    Otherwise Serve's log lines would pile up in memory, and a restarted controller would stop this
    replica.
    """
    handlers = logging.getLogger("ray.serve").handlers
    files = {each: each.target for each in handlers if isinstance(each, MemoryHandler)}
    try:
        yield
    finally:
        for buffer, file in files.items():
            buffer.setTarget(file)
