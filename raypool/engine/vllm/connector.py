"""The encoder-cache connector, through which vLLM asks for embeddings and loads them.

Only vLLM's scheduler knows which items its prefix cache and its encoder cache cover. It gives every
other item a slot in the staging region. The engine's actor fills the slot (`region_writer.py`), and
the ranks copy from it.
"""

import atexit
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import torch
import zmq
from vllm.config import ECTransferConfig, VllmConfig
from vllm.config.ec_manager_config import EncoderCacheManagerConfig
from vllm.distributed import get_pp_group
from vllm.distributed.ec_transfer.ec_connector.base import (
    ECConnectorBase,
    ECConnectorMetadata,
    ECConnectorRole,
    ECConnectorWorkerMetadata,
)
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import ECConnectorOutput
from vllm.v1.request import Request, RequestStatus

from raypool.device.region import Extent, RegionReader
from raypool.engine.slots import MissingItems, Staging
from raypool.engine.vllm.region_writer import (
    CALLER,
    RegionWriter,
    RequestTag,
    StepDecisions,
    open_socket,
)
from raypool.media.rows import dtype_name
from raypool.protocol.media import Key
from raypool.runtime.processes import die_with_parent
from raypool.vllm_compat import private

_LITTLE_TEXT = 128
"""The fewest tokens of text that are prefilled early, while the item after them is still missing.

A shorter head start is not worth a place in the batch and its KV blocks.
"""
_IDLE_AFTER_STEPS, _MAX_REST_MS = 4, 50


def transfer_config() -> ECTransferConfig:
    return ECTransferConfig(
        ec_connector=RowsConnector.__name__,
        ec_connector_module_path=__name__,
        ec_role="ec_consumer",
    )


def attach(vllm_config: VllmConfig, region_writer: RegionWriter, ballast_bytes: int = 0) -> None:
    """Make an engine that uses `transfer_config` take its embeddings from this region writer."""
    own = vllm_config.ec_manager_config
    vllm_config.ec_transfer_config.ec_connector_extra_config = {
        "address": region_writer.address,
        "region": region_writer.region.path,
        "nbytes": region_writer.region.nbytes,
        "ballast_bytes": ballast_bytes,
        "manager": own.encoder_cache_manager_cls,
    }
    gate = f"{__name__}.{GatedEncoderCache.__name__}"
    vllm_config.ec_manager_config = EncoderCacheManagerConfig(gate, own.manager_config)


class GatedEncoderCache(EncoderCacheManager):
    """An encoder cache manager that looks full for an item whose embeddings have not arrived.

    vLLM's scheduler then ends the prefill chunk before that item.
    """

    has_rows: Callable[[Request, MultiModalFeatureSpec], bool]

    @classmethod
    def create_manager(cls, *, cache_size: int, vllm_config: VllmConfig) -> "GatedEncoderCache":
        """Create the manager, subclassing the class that `--ec-manager-config` names, if any."""
        if name := vllm_config.ec_transfer_config.ec_connector_extra_config["manager"]:
            cls = type(cls.__name__, (cls, resolve_name(name)), {})
        return super().create_manager(cache_size=cache_size, vllm_config=vllm_config)

    def can_allocate(self, request: Request, input_id: int, *args: int, **kwargs: Any) -> bool:
        has_rows = self.has_rows(request, request.mm_features[input_id])
        return has_rows and super().can_allocate(request, input_id, *args, **kwargs)


@dataclass
class Loads(ECConnectorMetadata):
    """The scheduler's message to the workers: which items to copy from the region in this step."""

    images: list[tuple[int, Key, Extent]] = field(default_factory=list)
    """Each item's ticket, key and place in the region."""


@dataclass
class Loaded(ECConnectorWorkerMetadata):
    """The workers' message to the scheduler: which slots they have finished copying."""

    tickets: list[int]
    """A slot's ticket appears once for each rank that has finished its copy."""

    def aggregate(self, other: "Loaded") -> "Loaded":
        return Loaded(self.tickets + other.tickets)


@dataclass
class _Prefill:
    """A request whose prefill has not yet passed its last item."""

    request: Request
    computed: int
    is_fresh: bool = True
    """Whether the scheduler has looked at the request in this step, so `computed` is current."""

    @property
    def rank(self) -> tuple[bool, bool, Request]:
        is_running = self.request.status == RequestStatus.RUNNING
        return not is_running, not self.is_fresh, self.request


class RowsConnector(ECConnectorBase):
    """The encoder-cache connector that brings embeddings from the staging region into vLLM.

    vLLM creates one instance in its scheduler, and one in each worker.
    """

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        # This is done here, as the connector is the one part of raypool in every engine process.
        die_with_parent()
        # Garbage collection at exit would take seconds, and vLLM kills a process that exits slowly.
        atexit.register(gc.freeze)
        self._shared = vllm_config.ec_transfer_config.ec_connector_extra_config
        self._dtype, self._device = vllm_config.model_config.dtype, vllm_config.device_config.device
        self._reader: RegionReader | None = None
        self._reading: list[int] = []
        if role == ECConnectorRole.SCHEDULER:
            parallel = vllm_config.parallel_config
            # Only the ranks of the first pipeline stage read embeddings.
            ranks = parallel.world_size // parallel.pipeline_parallel_size
            is_chunked = vllm_config.scheduler_config.enable_chunked_prefill
            self._staging = Staging(self._shared["nbytes"], ranks, is_chunked)
            self._socket = open_socket(zmq.Context.instance())
            self._socket.connect(self._shared["address"])
            self._prefills: dict[str, _Prefill] = {}
            self._waiting_since_s: dict[str, float] = {}
            self._loads: dict[Key, tuple[int, int]] = {}
            self._has_listened, self._empty_steps = False, 0
            # Requests that wait for embeddings may fill half the batch. The rest is for those that
            # can run.
            self._parked, self._max_parked = 0, vllm_config.scheduler_config.max_num_seqs // 2

    # In the scheduler

    def bind_encoder_cache_query(self, query: Callable[..., int | None]) -> None:
        self._gate: GatedEncoderCache = private.encoder_cache_of(query)
        self._gate.has_rows = self._has_rows

    def has_cache_item(self, identifier: str) -> bool:
        """Always claim the item. On `False`, vLLM would not wait, but call the missing tower."""
        return True

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        """Record the request's progress, and return whether it may be scheduled in this step.

        A waiting request pins no KV blocks, so its number of computed tokens can change.
        """
        last = request.mm_features[-1].mm_position
        if last.offset + last.length <= num_computed_tokens:
            self._prefills.pop(request.request_id, None)
            return True
        self._listen()
        self._prefills[request.request_id] = prefill = _Prefill(request, num_computed_tokens)
        image = next(self._lacking(prefill), None)
        if image is None or self._has_rows(request, image):
            return True
        text = image.mm_position.offset - num_computed_tokens
        has_head_start = text >= _LITTLE_TEXT and self._parked < self._max_parked
        self._parked += (runs := has_head_start or request.status == RequestStatus.RUNNING)
        return runs

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        shape = request.get_num_encoder_embeds(index), _tag(request).width
        self._loads[request.mm_features[index].identifier] = shape

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Loads:
        loads, dtype = Loads(), dtype_name(self._dtype)
        for key, shape in self._loads.items():
            if key in self._gate.cached:  # false if its request was preempted in this step
                slot = self._staging.begin_reading(key)
                loads.images.append((slot.ticket, key, Extent(slot.runs, shape, dtype)))
        self._loads.clear()
        if self._prefills or self._staging.slots or self._waiting_since_s:
            self._order_rows(scheduler_output.num_scheduled_tokens)
        if started := scheduler_output.scheduled_new_reqs:
            self._socket.send_json(
                StepDecisions([], [], [], [_tag(each).caller for each in started])
            )
        self._rest_if_idle(scheduler_output)
        self._has_listened, self._parked = False, 0
        return loads

    def update_connector_output(self, connector_output: ECConnectorOutput) -> None:
        if loaded := connector_output.ec_connector_worker_meta:
            for ticket in loaded.tickets:
                self._staging.end_reading(ticket)

    def has_pending_push_work(self) -> bool:
        """Keep the core stepping until the slots are free, as ranks report only during a step."""
        return any(slot.readers or not self._prefills for slot in self._staging.slots.values())

    def reset(self) -> None:
        """Invalidate the region along with the encoder cache, as the tower may have changed."""
        if self.role == ECConnectorRole.SCHEDULER:
            self._staging.spoil_all()

    def request_finished(self, request: Request) -> tuple[bool, None]:
        self._prefills.pop(request.request_id, None)
        return False, None

    def _listen(self) -> None:
        """Read which slots were filled. This happens once a step, so all requests see the same."""
        while not self._has_listened and self._socket.get(zmq.EVENTS) & zmq.POLLIN:
            if (ticket := self._socket.recv_json()) is not None:
                self._staging.filled(ticket)
            self._empty_steps = 0
        self._has_listened = True

    def _has_rows(self, request: Request, image: MultiModalFeatureSpec) -> bool:
        return self._staging.has(image.identifier, self._nbytes(_tag(request), image))

    def _nbytes(self, tag: RequestTag, image: MultiModalFeatureSpec) -> int:
        return image.mm_position.get_num_embeds() * tag.width * self._dtype.itemsize

    def _lacking(self, prefill: _Prefill) -> Iterator[MultiModalFeatureSpec]:
        for image in prefill.request.mm_features:
            span = image.mm_position
            done = max(0, prefill.computed - span.offset)
            if done < span.length and image.identifier not in self._gate.cached:
                first, end = span.get_embeds_indices_in_range(done, span.length)
                if first < end:  # a sparse span may have only separators left
                    yield image

    def _order_rows(self, scheduled: dict[str, int]) -> None:
        requests, waiting = [], set()
        for prefill in sorted(self._prefills.values(), key=lambda each: each.rank):
            request = prefill.request
            prefill.computed += scheduled.get(request.request_id, 0)
            tag = _tag(request)
            images = [(i.identifier, self._nbytes(tag, i)) for i in self._lacking(prefill)]
            is_fresh = prefill.is_fresh or request.status == RequestStatus.RUNNING
            requests.append(MissingItems(tag.caller, images, is_fresh, tag.new))
            if is_fresh and images and not self._staging.has(*images[0]):
                waiting.add(tag.caller)
            prefill.is_fresh = False
        old, new = self._staging.plan(requests, time.monotonic())
        orders = StepDecisions(
            [slot.ticket for slot in old if not slot.is_filled],
            [(slot.ticket, slot.caller, slot.key, slot.runs) for slot in new],
            self._ended_waits(waiting),
        )
        if any(orders):
            self._socket.send_json(orders)

    def _ended_waits(self, waiting: set[str]) -> list[tuple[str, float]]:
        """Return each caller whose wait for embeddings has just ended, with its length in seconds.

        Only the scheduler can time the waits: of all the callers that lack an item, just one is
        asked.
        """
        before, now_s = self._waiting_since_s, time.monotonic()
        self._waiting_since_s = {caller: before.get(caller, now_s) for caller in waiting}
        return [(caller, now_s - before[caller]) for caller in before.keys() - waiting]

    def _rest_if_idle(self, step: SchedulerOutput) -> None:
        """Sleep while requests only wait for embeddings, to avoid a thousand empty steps a second.

        The region writer ends the sleep when embeddings or a new request arrive. The first sleeps
        are short, as such a request may still be on its way to the core.
        """
        self._empty_steps = 0 if step.total_num_scheduled_tokens else self._empty_steps + 1
        if (rests := self._empty_steps - _IDLE_AFTER_STEPS) > 0 and self._prefills:
            self._socket.poll(min(rests**2, _MAX_REST_MS))

    # In each worker

    def start_worker_services(self) -> None:
        if get_pp_group().is_first_rank:
            device = self._device
            if device.type == "cuda":
                device = torch.device("cuda", torch.cuda.current_device())
            self._reader = RegionReader(self._shared["region"], device)

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        if self._reader is not None:
            for ticket, key, extent in private.bound_metadata(self).images:
                encoder_cache[key] = self._reader.load(extent)
                self._reading.append(ticket)

    def build_connector_worker_meta(self) -> Loaded | None:
        if not (self._reader and (ended := len(self._reader.finished()))):
            return None
        tickets, self._reading = self._reading[:ended], self._reading[ended:]
        return Loaded(tickets)

    def save_caches(
        self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any
    ) -> None:
        raise NotImplementedError("an engine without a tower has no embeddings to save")

    def shutdown(self) -> None:
        if self.role == ECConnectorRole.SCHEDULER:
            self._socket.close()
        elif self._reader is not None:
            self._reader.close()


def _tag(request: Request | NewRequestData) -> RequestTag:
    return RequestTag(*request.sampling_params.extra_args[CALLER])
