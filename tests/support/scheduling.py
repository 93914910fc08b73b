"""vLLM's real scheduler with raypool's connector, writer and region, and no model.

A step checks what a model would need: that every rank has the right rows of each image in it.
"""

import asyncio
import copy
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce

import torch
from vllm import SamplingParams
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorRole
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.sampling_params import RequestOutputKind
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.outputs import ECConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from raypool.device.region import RegionReader, RegionSaver
from raypool.engine.vllm.connector import RowsConnector, attach
from raypool.engine.vllm.core_messages import CoreSocket, tag_of
from raypool.engine.vllm.news import NewsDesk
from raypool.engine.vllm.own_tower import OwnTower, _Offered
from raypool.engine.vllm.rank_copies import Loaded, Loads, Saves
from raypool.engine.vllm.region_writer import RegionWriter
from raypool.engine.vllm.scheduler import use_scheduler
from raypool.media.rows import to_rows, to_tensor
from raypool.protocol.engine import EmbeddingWait, Generation, SpoiledItem
from raypool.protocol.keys import is_adapted
from raypool.protocol.media import Layout

BLOCK, WIDTH = 16, 2
ROW_BYTES = 4 * WIDTH
PIXELS = MultiModalKwargsItem(
    {"pixel_values": MultiModalFieldElem(torch.ones(1), MultiModalBatchedField())}
)


def image(number, cost, is_sparse=False):
    """Its key. A sparse one has a separator after every row."""
    return f"{number} {cost} {is_sparse:d}"


def adapted(key):
    """Its key under an adapter of the tower."""
    return f"adapted: {key}"


def rows_of(key):
    number, cost, _ = map(int, key.split()[-3:])
    return torch.arange(cost * WIDTH, dtype=torch.float32).view(cost, WIDTH) + 1000 * number


class SlowReader(RegionReader):
    """As on a GPU, a copy ends some steps later. Until then its source must stay as it is."""

    def __init__(self, path, has_ended):
        super().__init__(path, torch.device("cpu"))
        self._has_ended, self._pending = has_ended, deque()

    def load(self, extent):
        self._pending.append((extent, rows := self._copy(extent)))
        return rows

    def finished(self):
        assert all(self._copy(extent).equal(rows) for extent, rows in self._pending)
        ended = []
        while self._pending and self._has_ended():
            ended.append(self._pending.popleft()[0])
        return ended


class Rig:
    def __init__(self, config, *, region=200, encoder_cache=100, blocks=200, ranks=1, **options):
        """Sizes are in rows. `options` may have any of `SchedulerConfig`'s."""
        self.core, self.updates = CoreSocket(), 0
        self.core.listen()
        self.region_writer = RegionWriter(self.core, region * ROW_BYTES, "float32")
        outbox_bytes = options.pop("outbox", 0) * ROW_BYTES
        self.own_tower = OwnTower(
            self.core, outbox_bytes, config.model_config, lambda: self.updates
        )
        self.verdicts, self.spoiled = self.own_tower.verdicts, {}
        self.news, self.begun = NewsDesk(self.core), []
        self.own_tower.on_begun = lambda item: self.begun.append((item.ticket, item.key))
        has_short_steps = options.pop("has_short_steps", False)
        has_ended, caches = options.pop("has_ended", lambda: True), options.pop("caches", True)
        config = copy.copy(config)
        if is_hybrid := options.pop("is_hybrid", False):
            config.model_config = model = copy.copy(config.model_config)
            model._model_info = replace(model._model_info, is_hybrid=True)
        for name in ("scheduler_config", "cache_config", "parallel_config", "ec_transfer_config"):
            setattr(config, name, copy.deepcopy(getattr(config, name)))
        vars(config.scheduler_config).update({"async_scheduling": False} | options)
        vars(config.cache_config).update(
            block_size=BLOCK, num_gpu_blocks=blocks, enable_prefix_caching=caches
        )
        config.parallel_config.world_size = ranks
        attach(config, self.core.address, self.region_writer.region, self.own_tower.outbox)
        use_scheduler(config, has_short_steps)
        spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        group = KVCacheGroup(
            kv_cache_specs={"layer": spec}, manager_config=manager, block_size=BLOCK
        )
        sizes = {"hash_block_size": BLOCK, "cache_hit_alignment_tokens": BLOCK}
        cache = KVCacheConfig(blocks, [], [group], **sizes)
        self._depth = 2 if config.scheduler_config.async_scheduling else 1
        kind = config.scheduler_config.get_scheduler_cls()
        self.scheduler = kind(config, cache, StructuredOutputManager(config), BLOCK)
        # A pool caches a hybrid model's prefixes only with chunked prefill.
        may_split = caches and config.scheduler_config.enable_chunked_prefill
        self.scheduler.need_mamba_block_aligned_split = is_hybrid and may_split
        self.scheduler.encoder_cache_manager.cache_size = encoder_cache
        self.scheduler.encoder_cache_manager.reset()
        self._ranks = [(RowsConnector(config, ECConnectorRole.WORKER), {}) for _ in range(ranks)]
        for rank, _ in self._ranks:
            rank._rank_loads = Loads(SlowReader(self.region_writer.region.path, has_ended))
        if outbox := self.own_tower.outbox:
            saver = RegionSaver(outbox.path, torch.device("cpu"))
            self._ranks[0][0]._rank_saves = self.saves = Saves(saver, self.core.address)
            # On this thread, so that a seed gives one schedule.
            self.saves._thread.submit = lambda work, *args: work(*args)
        self.encoded, self.shared, self.tower = [], [], rows_of
        """The keys that the engine's own tower has encoded, and those that have left its outbox."""
        self.step_tokens = []
        init_none_hash(sha256)
        self._steps, self._calls = deque(), {}
        self.requests, self.wants, self.asked = {}, [], []
        """`wants` are unanswered, each with its request's name. `asked` has every key so far."""
        self.waited_s = Counter()

    def add(self, name, *parts, max_tokens=1, priority=0, is_new=False, claims=(), streams=False):
        """A part is an image, or a number of text tokens. `claims` maps images to their claims."""
        tokens, features = [], []
        for part in parts:
            if isinstance(part, int):
                tokens += [part % 97] * part
                continue
            _, cost, is_sparse = map(int, part.split()[-3:])
            mask = torch.tensor([True, False] * cost) if is_sparse else None
            span = PlaceholderRange(len(tokens), cost * (1 + is_sparse), mask)
            pixels = PIXELS if part in claims or is_adapted(part) else None
            features.append(MultiModalFeatureSpec(pixels, "image", part, span))
            tokens += [99] * span.length
        params, stack = SamplingParams(max_tokens=max_tokens, ignore_eos=True), ExitStack()
        params.output_kind = RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY
        new = [feature.identifier for feature in features if is_new]
        generation, send = Generation(name, {}, params, {}), partial(self._receive, name)
        stack.enter_context(self.region_writer.calling(generation, WIDTH, new, send))
        stack.enter_context(self.verdicts.watching([f.identifier for f in features], send))
        self.region_writer.wake_scheduler()
        tag = tag_of(params)  # as `OwnTower.with_pixels` does, which needs Ray's object store
        tag.claims.update(claims)
        items = {key: Layout(len(rows_of(key))) for key in claims}
        self.own_tower._offered[tag.caller] = _Offered(items, WIDTH, self.updates)
        stack.callback(self.own_tower._offered.pop, tag.caller)
        self._calls[name] = stack
        self.requests[name] = Request(
            *(name, tokens, params, None),
            arrival_time=len(self.requests),
            mm_features=features,
            priority=priority,
            block_hasher=get_request_block_hasher(BLOCK, sha256),
        )
        self.scheduler.add_request(self.requests[name])

    def _receive(self, name, message):
        if isinstance(message, EmbeddingWait):
            self.waited_s[name] += message.seconds
        elif isinstance(message, SpoiledItem):
            self.spoiled[name] = message.key
        else:
            self.wants.append((name, message))
            self.asked.append(message.key)

    async def answer(self, index=0, tile=1000):
        _, want = self.wants.pop(index)
        pieces = [*map(to_rows, rows_of(want.key).split(tile))]
        await self.region_writer.fill(want.ticket, pieces, self.region_writer.tower)

    async def collect(self, index=0):
        """As the router does for an item that the engine has begun."""
        ticket, key = self.begun.pop(index)
        if rows := await self.own_tower.take(ticket):
            assert to_tensor(rows).equal(rows_of(key))
            self.shared.append(key)

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def reset(self, preempts=True):
        """As `pause_generation` with `clear_cache` does, or else `/reset_encoder_cache` alone."""
        while self._steps:
            self.scheduler.update_from_output(*self._steps.popleft())
        if preempts:
            self.scheduler.reset_prefix_cache(reset_running_requests=True)
        self.scheduler.reset_encoder_cache()
        for _, cache in self._ranks:
            cache.clear()

    @property
    def is_busy(self):
        return bool(self.scheduler.has_requests() or self._steps)

    async def step(self):
        if is_scheduled := self.scheduler.has_requests():
            self._steps.append((step := self.scheduler.schedule(), self._execute(step)))
        if len(self._steps) >= (self._depth if is_scheduled else 1):
            self.scheduler.update_from_output(*self._steps.popleft())
        await self._deliver()
        for name in [name for name in self._calls if self.requests[name].is_finished()]:
            self._calls.pop(name).close()
        self.wants = [(name, want) for name, want in self.wants if name in self._calls]

    async def _deliver(self):
        for _ in range(6):  # for the orders to reach the writer, and its wants their callers
            await asyncio.sleep(0)

    async def run(self, steps=3000, answers=lambda key: True):
        """Answer wants, until all is done or the steps are used up."""
        for _ in range(steps):
            while self.begun:
                await self.collect()
            if not self.is_busy:
                return
            await self.step()
            for index in reversed(range(len(self.wants))):
                if answers(self.wants[index][1].key):
                    await self.answer(index)

    def _execute(self, step):
        reports, encoded = [], []
        for name, numbers in step.scheduled_encoder_inputs.items():
            keys = [self.requests[name].mm_features[number].identifier for number in numbers]
            # Without a claim, a request has no pixels for the tower, unless its items are adapted.
            claims = tag_of(self.requests[name].sampling_params).claims
            assert all(key in claims or is_adapted(key) for key in keys)
            encoded += keys
        self.encoded += encoded
        self.step_tokens += [step.num_scheduled_tokens] if step.num_scheduled_tokens else []
        for rank, cache in self._ranks:
            for key in step.free_encoder_mm_hashes:
                cache.pop(key, None)
            rank.bind_connector_metadata(step.ec_connector_metadata)
            rank.start_load_caches(cache)
            cache |= {key: self.tower(key) for key in encoded}
            reports.append(rank.build_connector_worker_meta())
            assert cache.keys() == self.scheduler.encoder_cache_manager.cached.keys()
            assert all(
                cache[key].allclose(self.tower(key), 0, 0, True) for key in self._needed(step)
            )
        names = [*step.num_scheduled_tokens]
        loaded = reduce(Loaded.aggregate, filter(None, reports), Loaded([]))
        return ModelRunnerOutput(
            names,
            [[] if self.requests[name].is_prefill_chunk else [7] for name in names],
            ec_connector_output=ECConnectorOutput(ec_connector_worker_meta=loaded),
        )

    def _needed(self, step):
        for name, count in step.num_scheduled_tokens.items():
            end = self.requests[name].num_computed_tokens
            for feature in self.requests[name].mm_features:
                span = feature.mm_position
                places = range(
                    max(0, end - count - span.offset), min(span.length, end - span.offset)
                )
                if any(span.is_embed is None or span.is_embed[place] for place in places):
                    yield feature.identifier

    def assert_nothing_is_left(self):
        connector = self.scheduler.ec_connector
        assert not self.is_busy and not connector._prefills and not connector._staging.slots
        assert connector._staging._space._runs == [(0, self.region_writer.region.nbytes)]
        assert not self.region_writer._open and not self.region_writer._callers
        assert not connector._outbox._claims

    async def close(self):
        for call in self._calls.values():
            call.close()
        self.scheduler.ec_connector.shutdown()
        for rank, _ in self._ranks:
            rank.shutdown()
        self.core.close()
        self.region_writer.close()
        self.own_tower.close()
