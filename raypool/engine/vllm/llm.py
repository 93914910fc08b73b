"""A vLLM engine that asks for the embeddings that it lacks."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial
from math import inf
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from uuid import uuid4

import zmq
from prometheus_client import REGISTRY
from vllm.entrypoints.serve.dev.server_info.api_router import show_server_info
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from raypool.device.region import shared_memory
from raypool.engine.slots import outbox_bytes, region_bytes
from raypool.engine.vllm.adapted_items import AdaptedItems
from raypool.engine.vllm.adapters import EngineAdapters
from raypool.engine.vllm.config import ballast_bytes, pool_engine_config, skip_tower_profiling
from raypool.engine.vllm.connector import attach
from raypool.engine.vllm.controller import EngineController
from raypool.engine.vllm.core_messages import CoreSocket
from raypool.engine.vllm.crashes import CrashWatch
from raypool.engine.vllm.large_items import encode_between_steps
from raypool.engine.vllm.news import NewsDesk
from raypool.engine.vllm.own_tower import OwnTower
from raypool.engine.vllm.region_writer import RegionWriter
from raypool.engine.vllm.scheduler import use_scheduler
from raypool.engine.vllm.stock_stats import MediaHits, show_throughput_line
from raypool.engine.vllm.weights import WeightCalls
from raypool.errors import ConfigError, PausedError, RaypoolError
from raypool.lru import LruCache
from raypool.media.rows import dtype_name
from raypool.protocol.engine import EngineCache, EngineInfo, Generation, Neighbours
from raypool.protocol.media import Rows, TowerVersion
from raypool.protocol.pool import ResolvedModel
from raypool.runtime.streams import Send
from raypool.storage.scratch import ScratchFolder
from raypool.vllm_compat import private
from raypool.vllm_compat.errors import translated
from raypool.vllm_compat.names import Flag, Metric, Variable

T = TypeVar("T")
_SHUTDOWN_TIMEOUT_S = 5
_is_aborted: ContextVar[Callable[[], bool]] = ContextVar("is_aborted")

_MAX_IDS = 100_000
_NO_TOWER = "router.encode_on is engines, but this model has no tower of its own"
_NO_OUTBOX = (
    "router.encode_on is engines, but /dev/shm has no room for the engines' outboxes. Enlarge it "
    "with Docker's --shm-size, or on Kubernetes with an emptyDir of medium Memory"
)


class AbortLog:
    """A record of recent aborts, for requests that reach the engine after their own abort."""

    def __init__(self) -> None:
        self._at_s = LruCache[float](_MAX_IDS)
        self._all_at_s = -inf

    def add(self, request_ids: Iterable[str] | None, now_s: float) -> None:
        """Record an abort of these requests, or of every request if `request_ids` is `None`."""
        if request_ids is None:
            self._all_at_s = now_s
        for request_id in request_ids or ():
            self._at_s.put(request_id, now_s, 1)

    def covers(self, request_id: str, began_s: float) -> bool:
        """Whether the request was aborted. An abort before it began was for an earlier request."""
        at_s = self._at_s.peek(request_id)
        return began_s <= max(self._all_at_s, -inf if at_s is None else at_s)


class _AsyncLLM(AsyncLLM):
    async def add_request(self, request_id: str, *args: Any, **kwargs: Any) -> Any:
        """Add the request, then abort it if an abort came while its media were being read."""
        outputs = await super().add_request(request_id, *args, **kwargs)
        if _is_aborted.get()():
            await self.abort(outputs.request_id, internal=True)
        return outputs


class Llm:
    """vLLM's `AsyncLLM`, with the staging region, adapters and controls that a pool adds to it."""

    def __init__(self, resolved: ResolvedModel, neighbours: Neighbours) -> None:
        """Blocks until the model is loaded. Construct it off the event loop."""
        config = resolved.config
        self._sockets = ScratchFolder()
        _keep_sockets_in(self._sockets.path)
        vllm_config = pool_engine_config(resolved, neighbours)
        budget = MultiModalBudget(vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
        self._budget = budget
        model = vllm_config.model_config
        is_chunked = vllm_config.scheduler_config.enable_chunked_prefill
        at_once = budget.get_encoder_budget() if is_chunked else budget.encoder_cache_size
        most_rows = min(at_once, model.max_model_len)
        row_bytes = resolved.width * model.dtype.itemsize
        largest = budget.mm_max_toks_per_item
        self._largest_image = min(largest.get("image") or max(largest.values()), most_rows)
        least = most_rows
        # With chunked prefill, the region need not have room for the longest clip.
        if is_chunked and len(largest) > 1:
            in_a_step = vllm_config.scheduler_config.max_num_batched_tokens
            least = min(least, max(self._largest_image, in_a_step))
        shared, least_bytes = shared_memory(), least * row_bytes
        sizes = config.engine.region_size, least_bytes, most_rows * row_bytes
        nbytes = region_bytes(*sizes, shared, neighbours)
        self._fitting_rows = nbytes // row_bytes
        outbox = (
            outbox_bytes(nbytes, least_bytes, shared, neighbours) if resolved.engines_encode else 0
        )
        if config.router.encode_on == "engines" and not outbox:
            raise ConfigError(_NO_OUTBOX if resolved.engines_encode else _NO_TOWER)
        self.core = CoreSocket()
        self.region_writer = RegionWriter(self.core, nbytes, dtype_name(model.dtype))
        self.own_tower = OwnTower(self.core, outbox, model, lambda: self.controller.updates)
        self.news = NewsDesk(self.core)
        self.own_tower.on_begun = self.news.note_begun
        skip_tower_profiling(vllm_config, encodes=resolved.engines_encode)
        ballast = ballast_bytes(vllm_config, budget.encoder_cache_size, row_bytes)
        regions = self.region_writer.region, self.own_tower.outbox
        attach(vllm_config, self.core.address, *regions, ballast, resolved.engines_encode)
        use_scheduler(vllm_config, has_short_steps=config.engine.steps == "auto")
        self._probe: asyncio.Task[bool] | None = None
        self._aborts = AbortLog()
        self._running = Counter[str]()
        show_throughput_line()
        self._llm = _AsyncLLM.from_vllm_config(
            vllm_config,
            usage_context=UsageContext.OPENAI_API_SERVER,
            disable_log_stats=config.engine.args.get(Flag.DISABLE_LOG_STATS, False),
        )
        self.media_hits = MediaHits()
        private.replace_media_stats(self._llm.renderer, self.media_hits.take)
        self.controller = EngineController(self._llm, self.region_writer)
        self._crashes = CrashWatch(self._llm, self.core, self.region_writer, self.controller)
        self._stuck_after_s = config.recovery.stuck_after_s
        self.weights, self.adapters = WeightCalls(self._llm), EngineAdapters(self._llm)
        self.adapted_items = AdaptedItems(model)
        private.keep_media_keys(self._llm.input_processor)

    async def choose_random_stream(self, stream: int) -> None:
        await self._llm.collective_rpc("raypool_choose_random_stream", args=(stream,))

    async def describe(self) -> EngineInfo:
        weights, budget = await self._llm.collective_rpc("raypool_weight_bytes"), self._budget
        vllm_config, outbox = self._llm.vllm_config, self.own_tower.outbox
        is_sharded = vllm_config.model_config.multimodal_config.mm_encoder_tp_mode == "weights"
        tower_ranks = vllm_config.parallel_config.tensor_parallel_size if is_sharded else 1
        tasks, task = ("generate",), "generate"
        if vllm_config.model_config.runner_type == "pooling":
            tasks = await self._llm.get_supported_tasks()
            task = vllm_config.model_config.get_pooling_task(tasks)
        return EngineInfo(
            max_model_len=self._llm.model_config.max_model_len,
            encoder_budget=min(budget.get_encoder_budget(), self._fitting_rows),
            max_images=budget.mm_limits.get("image", 0),
            max_num_seqs=vllm_config.scheduler_config.max_num_seqs,
            weight_bytes=sum(weights),
            region_bytes=self.region_writer.region.nbytes,
            largest_image=self._largest_image,
            world_size=vllm_config.parallel_config.world_size,
            outbox_bytes=outbox.nbytes if outbox else 0,
            shared_bytes=shared_memory().total_bytes,
            tower_ranks=tower_ranks if outbox else 0,
            tasks=tasks,
            task=task,
        )

    async def server_info(self, config_format: str) -> bytes:
        """Return the body of vLLM's /server_info, whose handler reads only the app's config."""
        state = SimpleNamespace(vllm_config=self._llm.vllm_config)
        request = SimpleNamespace(app=SimpleNamespace(state=state))
        return (await show_server_info(request, config_format)).body

    async def checked(self, work: Awaitable[T]) -> T:
        """Await `work`, and translate vLLM's errors into raypool's."""
        with translated(is_dead=lambda: not self.alive):
            return await work

    @property
    def alive(self) -> bool:
        return not self._llm.errored

    async def survives_step(self) -> bool:
        """Whether the core ends its current step without dying. It answers only between steps."""
        try:
            await self._llm.is_paused()
        except Exception:  # also when the core is shutting down, which is no fault to log
            return False
        return True

    def unanswered_s(self) -> float:
        """How long the core has left a probe unanswered. It answers between any two steps."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self.survives_step())  # `alive` reports a dead core
            self._probed_at = time.monotonic()
        return time.monotonic() - self._probed_at

    def before_closing(self) -> None:
        """If the engine is being closed because a step hangs, fail its requests with that cause."""
        # A new probe would reach a core that is shutting down, and be logged as a failure.
        is_probing = self._probe is not None and not self._probe.done()
        is_late = is_probing and round(self.unanswered_s(), 1) >= self._stuck_after_s
        is_stuck = is_late and not self.weights.calls
        self._crashes.before_closing(self._probed_at if is_stuck else None)

    def metrics(self) -> list[Any]:
        return [family for family in REGISTRY.collect() if family.name.startswith(Metric.PREFIX)]

    async def log_stats(self) -> None:
        await self._llm.do_log_stats()

    def reading(self, name: str) -> float:
        """Read one of vLLM's Prometheus counters or gauges, without collecting its histograms."""
        families = REGISTRY.restricted_registry([name]).collect()
        return sum(sample.value for family in families for sample in family.samples)

    async def generate(
        self, generation: Generation, began_s: float, send: Send
    ) -> AsyncGenerator[RequestOutput | PoolingRequestOutput, None]:
        """`began_s` is when the request reached its front end, by this process's clock."""
        self.controller.check_open()
        request_id = generation.request_id
        _is_aborted.set(lambda: self._aborts.covers(request_id, began_s))
        self._running[request_id] += 1
        try:
            with (
                self._crashes.watching(generation),
                translated(is_dead=lambda: not self.alive),
                self.adapters.applied(generation) as generation,
            ):
                if adapter := self.adapters.changing_tower(generation):
                    generation = await self.adapted_items.with_pixels(generation, adapter, send)
                    self.controller.check_open()
                self.region_writer.wake_scheduler()
                run = self._llm.encode if generation.is_pooling else self._llm.generate
                outputs = run(
                    generation.prompt, generation.params, request_id, **generation.options
                )
                async with aclosing(outputs):  # closing it aborts the request
                    first = await anext(outputs)
                    if adapter and generation.keys:  # the core has its own copy of the pixels
                        generation.prompt["mm_kwargs"].clear()
                    if generation.is_pooling:
                        _check_pooled(first)
                    await self.own_tower.verdicts.wait_for(generation.keys)
                    yield first
                    del first  # which holds the whole prompt
                    async for output in outputs:
                        output.prompt = output.prompt_token_ids = None  # sent in the first output
                        yield output
        finally:
            self._running[request_id] -= 1
            if not self._running[request_id]:
                del self._running[request_id]

    async def encode(self, tower: TowerVersion, pixels: Any, cost: int) -> Rows | RaypoolError:
        check = partial(self.controller.check_tower, tower)
        return await encode_between_steps(self._llm, pixels, cost, check)

    async def abort(self, request_ids: Sequence[str] | None) -> int:
        """End these requests, or all, with the reason `abort`. Returns how many ran here."""
        self._aborts.add(request_ids, time.monotonic())
        named = self._running if request_ids is None else request_ids
        running = [request_id for request_id in named if request_id in self._running]
        await self.checked(self._llm.abort(running))
        return len(running)

    async def reset(self, cache: EngineCache, *args: bool) -> bool:
        """Call vLLM's `reset_prefix_cache`, `reset_mm_cache` or `reset_encoder_cache`."""
        resets = {
            "prefix": self._llm.reset_prefix_cache,
            "mm": self._llm.reset_mm_cache,
            "encoder": self._llm.reset_encoder_cache,
        }
        return await self.checked(resets[cache](*args)) is not False

    async def reset_all(self) -> None:
        await self.controller.reset_all()
        self.own_tower.verdicts.forget()

    def close(self) -> None:
        self._llm.shutdown(timeout=_SHUTDOWN_TIMEOUT_S)
        self.region_writer.close()
        self.own_tower.close()
        self._sockets.close()


def _check_pooled(output: PoolingRequestOutput) -> None:
    """vLLM answers an aborted request with an empty vector, which must not pass for a result."""
    if output.error is None and not output.outputs.data.numel():
        raise PausedError("the request was aborted before the model had read it")


def _keep_sockets_in(folder: Path) -> None:
    """Have vLLM put its socket files in this folder, as it never deletes them itself."""
    if len(os.fsencode(folder / str(uuid4()))) <= zmq.IPC_PATH_MAX_LEN:
        os.environ.setdefault(Variable.RPC_BASE_PATH, str(folder))
