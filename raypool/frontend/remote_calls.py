"""A front end's calls for programs in other processes, which need not have vLLM or torch."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raypool.frontend.pool_client import waiting_for_room
from raypool.protocol.media import Kind
from raypool.results import EncodedImage, Generated, Pooled, Ranking, Scores

# A `Client` imports this module to name the methods.
if TYPE_CHECKING:
    from raypool.chat_results import Answer, ChatCompletionChunk
    from raypool.frontend.frontend import Frontend

Messages = Sequence[Mapping[str, Any]]


class RemoteCalls:
    """Serves a `Client`, or a Ray Serve handle. A request waits out an overload, as in `Pool`."""

    _frontend: "Frontend"

    def __init__(self, frontend: "Frontend") -> None:
        self._frontend = frontend

    async def chat(self, messages: Messages, params: Mapping[str, Any]) -> "Answer":
        from raypool.chat_results import Answer

        with self._serving():
            answer = await self._frontend.chat(messages, params)
        converted = Answer.construct(**answer.model_dump(mode="json", exclude={"trace"}))
        converted.trace = answer.trace
        return converted

    async def stream(
        self, messages: Messages, params: Mapping[str, Any]
    ) -> AsyncGenerator["ChatCompletionChunk", None]:
        from raypool.chat_results import ChatCompletionChunk

        with self._serving():
            async with aclosing(self._frontend.stream(messages, params)) as chunks:
                async for chunk in chunks:
                    yield ChatCompletionChunk.construct(**json.loads(chunk))

    async def generate(self, chunks: Any, params: Mapping[str, Any]) -> Generated:
        with self._serving():
            return await self._frontend.generate(chunks, params)

    async def encode(self, items: list[Any], modality: Kind, with_rows: bool) -> list[EncodedImage]:
        with self._serving():
            images = await self._frontend.encode({modality: items}, with_rows)
        # NumPy has no bfloat16, and float32 holds every 16-bit value exactly.
        return [replace(i, rows=i.rows.float().numpy()) if with_rows else i for i in images]

    async def embed(self, inputs: list[Any], params: Mapping[str, Any]) -> list[Pooled]:
        with self._serving():
            return await self._frontend.pooling.embed(inputs, params)

    async def classify(self, inputs: list[Any], params: Mapping[str, Any]) -> list[Pooled]:
        with self._serving():
            return await self._frontend.pooling.classify(inputs, params)

    async def score(self, sides: Sequence[list[Any]], params: Mapping[str, Any]) -> Scores:
        """`sides` has the queries, and then the documents."""
        with self._serving():
            return await self._frontend.pooling.score(sides[0], sides[1], params)

    async def rerank(self, sides: Sequence[Any], params: Mapping[str, Any]) -> Ranking:
        """`sides` has the query, and then the documents."""
        with self._serving():
            return await self._frontend.pooling.rerank(sides[0], sides[1], params)

    async def train(
        self,
        engine: int | None,
        method: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Call a method of `TrainerClient`."""
        return await method(self._frontend.trainer(engine), *args, **kwargs)

    async def stats(self) -> dict[str, Any]:
        return dict(await self._frontend.stats())

    async def reset_cache(self) -> None:
        await self._frontend.reset_cache()

    @contextmanager
    def _serving(self) -> Iterator[None]:
        pool = self._frontend.pool
        pool.in_flight += 1
        try:
            with waiting_for_room():
                yield
        finally:
            pool.in_flight -= 1
