"""The Ray actor around one vLLM engine. It imports vLLM only when it starts."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from importlib import import_module
from typing import TYPE_CHECKING, Any

import psutil
from ray import ObjectRef

from raypool.config import Config
from raypool.encoders.model_actor import ModelActor
from raypool.errors import RaypoolError
from raypool.protocol.encoder import BatchReport
from raypool.protocol.engine import (
    Claim,
    EngineCache,
    EngineInfo,
    EngineNews,
    Neighbours,
    Submission,
)
from raypool.protocol.media import Key, Prepared, Rows, TowerVersion
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.status import EngineStatus
from raypool.protocol.training import Adapter, Checksums, EngineTarget, PauseChange, WorkerCall
from raypool.runtime.calls import fetch
from raypool.runtime.processes import own_bytes
from raypool.runtime.service import Service
from raypool.runtime.streams import Endpoint, Send, StreamServer
from raypool.storage.adapter_copies import AdapterFiles
from raypool.vllm_compat.names import Metric

if TYPE_CHECKING:
    from raypool.engine.vllm.llm import Llm


class Engine(ModelActor, Service):
    """The actor that holds one vLLM engine. Front ends and the supervisor call it."""

    _llm: "Llm"
    _served = _running = 0

    async def import_early(self, config: Config) -> None:
        await self._on_thread(import_module, "raypool.engine.vllm.llm")

    async def start(self, resolved: ResolvedModel, neighbours: Neighbours) -> EngineInfo:
        def load() -> "Llm":
            from raypool.engine.vllm.llm import Llm

            return Llm(resolved, neighbours)

        self._llm = await self._on_thread(load)
        self._llm.core.listen()
        await self._llm.choose_random_stream(neighbours.random_stream)
        self._family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self._info = await self._llm.describe()
        self._streams = StreamServer(self.generate)
        return self._info

    async def endpoint(self, after_s: float) -> Endpoint:
        """Where front ends connect in order to run `generate`."""
        return await self._streams.endpoint(after_s)

    async def generate(self, submission: Submission, send: Send) -> None:
        """Send a generation's outputs, and requests for the pixels and embeddings it lacks."""
        generation, llm = submission.generation, self._llm
        outputs = llm.generate(generation, time.monotonic() - submission.age_s, send)
        llm.media_hits.record(len(generation.keys), len(submission.new))
        self._served += 1
        self._running += 1
        try:
            with (
                llm.region_writer.calling(generation, submission.width, submission.new, send),
                llm.own_tower.verdicts.watching(generation.keys, send),
            ):
                async with llm.own_tower.with_pixels(submission, send), aclosing(outputs):
                    async for output in outputs:
                        send(output)
        finally:
            self._running -= 1

    async def supply(self, ticket: int, rows: Sequence[ObjectRef], tower: TowerVersion) -> None:
        """Answer an `EmbeddingRequest`. The embeddings are read in place in the object store."""
        if self._llm.region_writer.is_open(ticket):
            await self._llm.region_writer.fill(ticket, await fetch(asyncio.gather(*rows)), tower)

    async def supply_pixels(self, ticket: int, items: Sequence[Prepared]) -> None:
        """Answer a `PixelRequest`."""
        self._llm.own_tower.supply(ticket, items)

    async def supply_adapted(self, ticket: int, item: Prepared) -> None:
        """Answer an `AdaptedPixelRequest`."""
        await self._llm.adapted_items.supply(ticket, item)

    async def survives_step(self) -> bool:
        """Whether the core ends its current step without dying. A hung core blocks this call."""
        return await self._llm.survives_step()

    async def abort(self, request_ids: Sequence[str] | None) -> int:
        return await self._llm.abort(request_ids)

    async def reset(self, cache: EngineCache, flags: Sequence[bool]) -> bool:
        return await self._llm.reset(cache, *flags)

    async def reset_all(self) -> None:
        # Shielded, because a cancelled reset might leave the engine paused.
        await asyncio.shield(self._llm.reset_all())

    async def server_info(self, config_format: str) -> bytes:
        return await self._llm.server_info(config_format)

    # For the router

    async def encode(
        self, tower: TowerVersion, costs: Sequence[int], _: None, tiles: Sequence[int], pixels: Any
    ) -> tuple[BatchReport, Rows | None]:
        """As `Encoder.encode`, for a batch of one item that is too large for an encoder."""
        began_s = time.monotonic()
        rows = await self._llm.checked(self._llm.encode(tower, pixels[tiles[0]], costs[0]))
        if isinstance(rows, RaypoolError):
            return BatchReport([rows], time.monotonic() - began_s), None
        return BatchReport([rows.data.nbytes], time.monotonic() - began_s), rows

    async def news(self, is_first: bool) -> EngineNews:
        return await self._llm.news.next(is_first)

    async def withdraw(self, key: Key, claim: Claim) -> None:
        self._llm.own_tower.withdraw(key, claim)

    async def take_rows(self, ticket: int) -> tuple[tuple[int, TowerVersion] | None, Rows | None]:
        """Return the size and version of a begun item's embeddings, and then the embeddings."""
        rows = await self._llm.own_tower.take(ticket)
        return (rows.data.nbytes, self._llm.region_writer.tower) if rows else None, rows

    # For the supervisor

    async def change_pause(self, change: PauseChange) -> None:
        await self._llm.checked(self._llm.controller.change_pause(change))

    async def follow(self, target: EngineTarget) -> None:
        await self._llm.checked(self._llm.controller.follow(target))

    async def call_workers(self, call: WorkerCall, place: int, needs_all: bool) -> list[Any]:
        return await self._llm.checked(self._llm.weights.call(call, place, needs_all))

    async def checksums(self, tower_names: Sequence[str] | None) -> Checksums:
        return await self._llm.checked(self._llm.weights.checksums(tower_names))

    async def tower(self, tower_names: Sequence[str]) -> Any:
        return await self._llm.checked(self._llm.weights.tower(tower_names))

    async def copy_adapter(self, adapter: Adapter, files: AdapterFiles | None) -> str:
        return await self._llm.checked(self._llm.adapters.copy(adapter, files))

    async def adapter_files(self, adapter: Adapter) -> AdapterFiles:
        return await self._llm.checked(self._llm.adapters.files(adapter))

    async def load_adapter(self, adapter: Adapter) -> bool:
        """Returns whether the adapter changes the tower."""
        return await self._llm.checked(self._llm.adapters.load(adapter))

    async def serve_adapters(self, adapters: Sequence[Adapter], lacking: dict[str, str]) -> None:
        self._llm.adapters.serve(adapters, lacking)

    async def status(self) -> EngineStatus:
        if not self._llm.alive:
            raise RaypoolError("its core process died")
        return {
            "busy_s": round(self._llm.unanswered_s(), 1),
            "requests": self._served,
            "running": self._running,
            "waiting": int(self._llm.reading(Metric.WAITING)),
            "kv_cache_share": self._llm.reading(Metric.KV_CACHE_SHARE),
            "memory_bytes": own_bytes(self._family),
            "prompt_tokens": int(self._llm.reading(Metric.PROMPT_TOKENS)),
            "tokens": int(self._llm.reading(Metric.TOKENS)),
            "preemptions": int(self._llm.reading(Metric.PREEMPTIONS)),
            "images_encoded": self._llm.own_tower.images,
            "images_copied": self._llm.region_writer.images,
            "bytes_copied": self._llm.region_writer.nbytes,
            "region_bytes": self._info.region_bytes,
            "weight_bytes": self._info.weight_bytes,
        }

    async def vllm_metrics(self) -> list[Any]:
        return self._llm.metrics()

    async def log_stats(self) -> None:
        await self._llm.log_stats()

    async def close(self) -> None:
        if hasattr(self, "_llm"):  # an engine that never started has nothing to close
            self._llm.before_closing()
            self._llm.core.close()
            await self._on_thread(self._llm.close)
            self._llm.adapters.close()
