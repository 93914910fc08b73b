"""The items of a request whose adapter changes the tower or its connector.

Encoders have no adapters. So such a request brings the pixels of all its items, and vLLM encodes
them with the engine's own tower, as in stock. Their embeddings have keys of their own, and stay in
the engine's encoder cache.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems

from raypool.encoders.vllm.processor.layouts import unpack
from raypool.encoders.vllm.processor.tensors import unpack_whole
from raypool.engine.vllm.core_messages import tag_of
from raypool.protocol.engine import AdaptedPixelRequest, Generation
from raypool.protocol.keys import adapted_key
from raypool.protocol.media import Key, Layout, Prepared
from raypool.protocol.training import Adapter
from raypool.runtime.calls import fetch, gather_or_cancel
from raypool.runtime.streams import Send


class AdaptedItems:
    """Asks front ends for pixels, and puts them into prompts under an adapter's keys."""

    def __init__(self, model: ModelConfig) -> None:
        self._model, self._tickets = model, count()
        self._asked: dict[int, asyncio.Future[tuple[Layout, Sequence[Any]]]] = {}

    async def with_pixels(self, generation: Generation, adapter: Adapter, send: Send) -> Generation:
        """Return a tagged generation with all its items whole, and keyed by the adapter's load."""
        if not (keys := [*dict.fromkeys(generation.keys)]):
            return generation
        # A front end that has not heard of this load may have sent claims for the base model.
        tag_of(generation.params).claims.clear()
        items = await gather_or_cancel(self._item(key, send) for key in keys)
        by_key, groups = dict(zip(keys, items, strict=True)), generation.prompt["mm_hashes"].items()
        inputs = {modality: [by_key[key] for key in own] for modality, own in groups}
        hashes = {modality: [adapted_key(key, adapter) for key in own] for modality, own in groups}
        changes = {"mm_kwargs": MultiModalKwargsItems(inputs), "mm_hashes": hashes}
        return replace(generation, prompt=generation.prompt | changes)

    async def supply(self, ticket: int, item: Prepared) -> None:
        """Raises if the pixels are lost. The front end then makes them again, and calls again."""
        pieces = await fetch(item.pixels)
        if (asked := self._asked.get(ticket)) and not asked.done():
            asked.set_result((item.layout, pieces))

    async def _item(self, key: Key, send: Send) -> MultiModalKwargsItem:
        self._asked[ticket := next(self._tickets)] = asyncio.get_running_loop().create_future()
        try:
            send(AdaptedPixelRequest(ticket, key))
            layout, pieces = await self._asked[ticket]
        finally:
            del self._asked[ticket]
        metadata, _ = unpack(layout)
        return await asyncio.to_thread(unpack_whole, pieces, metadata, layout.modality, self._model)
