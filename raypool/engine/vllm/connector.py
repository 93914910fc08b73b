"""The encoder-cache connector, through which vLLM asks for embeddings and loads them.

Only vLLM's scheduler knows which items its prefix cache and its encoder cache cover. It gives every
other item a slot in the staging region. The engine's actor fills the slot (`region_writer.py`), and
the ranks copy from it. An item with a claim needs no slot: vLLM runs the engine's own tower on it,
and one rank copies the embeddings to the outbox (`own_tower.py`). An item with an adapted key needs
neither, as its embeddings never leave the engine (`adapted_items.py`).
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import zmq
from vllm.config import ECTransferConfig, VllmConfig
from vllm.config.ec_manager_config import EncoderCacheManagerConfig
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorRole
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import ECConnectorOutput
from vllm.v1.request import Request, RequestStatus

from raypool.device.region import Extent, Region
from raypool.engine.outbox import Outbox
from raypool.engine.slots import MissingItems, Staging
from raypool.engine.vllm import core_messages
from raypool.engine.vllm.core_messages import (
    Begun,
    Filled,
    Freed,
    Message,
    RequestTag,
    Slots,
    Started,
    Withdrawn,
)
from raypool.engine.vllm.rank_copies import Copies, RankConnector
from raypool.media.rows import dtype_name
from raypool.protocol.keys import is_adapted
from raypool.protocol.media import Key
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
        # The engine's own tower needs no other role. As a producer, an engine would run the tower
        # on the largest item at start-up, even if it has none.
        ec_role="ec_consumer",
    )


def attach(
    vllm_config: VllmConfig,
    address: str,
    region: Region,
    outbox: Region | None,
    ballast_bytes: int = 0,
    keeps_tower: bool = False,
) -> None:
    """Connect an engine that uses `transfer_config` to its actor's socket and regions.

    Without an outbox, the engine takes no claims.
    """
    own = vllm_config.ec_manager_config
    vllm_config.ec_transfer_config.ec_connector_extra_config = {
        "address": address,
        "region": region.path,
        "nbytes": region.nbytes,
        "outbox": outbox.path if outbox else None,
        "outbox_bytes": outbox.nbytes if outbox else 0,
        "keeps_tower": keeps_tower,
        "ballast_bytes": ballast_bytes,
        "manager": own.encoder_cache_manager_cls,
    }
    gate = f"{__name__}.{GatedEncoderCache.__name__}"
    vllm_config.ec_manager_config = EncoderCacheManagerConfig(gate, own.manager_config)


class GatedEncoderCache(EncoderCacheManager):
    """An encoder cache manager that looks full for an item that is not ready.

    Such an item's embeddings have not arrived, or the outbox has no room for them. vLLM's scheduler
    then ends the prefill chunk before that item.
    """

    is_ready: Callable[[Request, MultiModalFeatureSpec], bool]

    @classmethod
    def create_manager(cls, *, cache_size: int, vllm_config: VllmConfig) -> "GatedEncoderCache":
        """Create the manager, subclassing the class that `--ec-manager-config` names, if any."""
        if name := vllm_config.ec_transfer_config.ec_connector_extra_config["manager"]:
            cls = type(cls.__name__, (cls, resolve_name(name)), {})
        return super().create_manager(cache_size=cache_size, vllm_config=vllm_config)

    def can_allocate(self, request: Request, input_id: int, *args: int, **kwargs: Any) -> bool:
        is_ready = self.is_ready(request, request.mm_features[input_id])
        return is_ready and super().can_allocate(request, input_id, *args, **kwargs)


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


class RowsConnector(RankConnector):
    """The encoder-cache connector that brings embeddings from the staging region into vLLM.

    vLLM creates one instance in its scheduler, and one in each worker. This class adds the
    scheduler's half to the workers' half.
    """

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        if role == ECConnectorRole.SCHEDULER:
            parallel = vllm_config.parallel_config
            # Only the ranks of the first pipeline stage read embeddings.
            ranks = parallel.world_size // parallel.pipeline_parallel_size
            is_chunked = vllm_config.scheduler_config.enable_chunked_prefill
            self._staging = Staging(self._shared["nbytes"], ranks, is_chunked)
            self._outbox = Outbox(self._shared["outbox_bytes"])
            self._saves: dict[Key, tuple[int, Extent]] = {}
            self._socket = core_messages.open_socket(zmq.Context.instance())
            self._socket.connect(self._shared["address"])
            self._prefills: dict[str, _Prefill] = {}
            self._is_chunked = is_chunked
            self._is_hybrid = vllm_config.model_config.is_hybrid
            self._step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
            self._displaced: dict[str, set[Key]] = {}
            """Without chunked prefill: the cached items that a request's own earlier items would
            evict. vLLM then undoes the whole plan, so these items never look missing."""
            self._waiting_since_s: dict[str, float] = {}
            self._loads: dict[Key, tuple[tuple[int, int], str]] = {}
            """The shape and the modality of each item that this step loads."""
            self._has_listened, self._empty_steps = False, 0
            # Requests that wait for embeddings may fill half the batch. The rest is for those that
            # can run.
            self._parked, self._max_parked = 0, vllm_config.scheduler_config.max_num_seqs // 2

    def bind_encoder_cache_query(self, query: Callable[..., int | None]) -> None:
        self._gate: GatedEncoderCache = private.encoder_cache_of(query)
        self._gate.is_ready = self._is_ready

    def has_cache_item(self, identifier: str) -> bool:
        """Whether the pool supplies the item. On `False`, vLLM runs the engine's own tower."""
        return not (is_adapted(identifier) or self._outbox.is_claimed(identifier))

    def on_new_request(self, request: Request) -> None:
        self._outbox.add(request.request_id, _tag(request).claims)
        self._empty_steps = 0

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
        if (image := self._awaited(prefill, self._lacking(prefill))) is None:
            return True
        text = image.mm_position.offset - num_computed_tokens
        if self._is_hybrid and text < self._step_tokens:
            return False
        has_head_start = text >= _LITTLE_TEXT and self._parked < self._max_parked
        self._parked += (runs := has_head_start or request.status == RequestStatus.RUNNING)
        return runs

    def _awaited(
        self, prefill: _Prefill, lacking: Iterable[MultiModalFeatureSpec]
    ) -> MultiModalFeatureSpec | None:
        """Return the item whose embeddings the request waits for, or `None` if it can go on.

        Most models wait only for their next item. A hybrid model takes two more steps whenever a
        chunk ends early, so it also waits for the step's later items, if those are on their way.
        """
        step_end = prefill.computed + self._step_tokens
        for index, image in enumerate(lacking):
            is_due = image.mm_position.offset < step_end and image.identifier in self._staging.slots
            if index and not is_due:
                break
            if not self._has_rows(prefill.request, image):
                return image
            if not self._is_hybrid:
                break
        return None

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        if self.has_cache_item(key := request.mm_features[index].identifier):
            shape = request.get_num_encoder_embeds(index), _tag(request).width
            self._loads[key] = shape, request.mm_features[index].modality

    def commit_local_encode(self, request: Request, index: int) -> None:
        tag, key = _tag(request), request.mm_features[index].identifier
        if is_adapted(key):
            return
        ticket, place = self._outbox.begin(key)
        shape = request.get_num_encoder_embeds(index), tag.width
        extent = Extent([(place.start, len(place))], shape, dtype_name(self._dtype))
        self._saves[key] = ticket, extent
        self.tell_actor(Begun(ticket, tag.caller, key, place.start))

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Copies:
        copies, dtype = Copies(saves=self._saves), dtype_name(self._dtype)
        for key, (shape, modality) in self._loads.items():
            if key in self._gate.cached:  # false if its request was preempted in this step
                slot = self._staging.begin_reading(key)
                copies.loads.append((slot.ticket, key, Extent(slot.runs, shape, dtype)))
                if modality == "audio":
                    copies.audio.add(key)
        self._loads, self._saves = {}, {}
        self._outbox.end_step()
        if self._prefills or self._staging.slots or self._waiting_since_s:
            self._order_rows(scheduler_output.num_scheduled_tokens)
        if started := scheduler_output.scheduled_new_reqs:
            self.tell_actor(Started([_tag(each).caller for each in started]))
        self._empty_steps = (
            0 if scheduler_output.total_num_scheduled_tokens else self._empty_steps + 1
        )
        self._has_listened, self._parked = False, 0
        return copies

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
        self._displaced.pop(request.request_id, None)
        self._outbox.remove(request.request_id, _tag(request).claims)
        return False, None

    def rest_if_idle(self) -> None:
        """Sleep while requests only wait for embeddings, to avoid a thousand empty steps a second.

        The engine's actor ends the sleep when embeddings or a new request arrive. The first sleeps
        are short, as such a request may still be on its way to the core.
        """
        if (rests := self._empty_steps - _IDLE_AFTER_STEPS) > 0 and self._prefills:
            self._socket.poll(min(rests**2, _MAX_REST_MS))

    def tell_actor(self, message: Message) -> None:
        core_messages.send(self._socket, message)

    def _listen(self) -> None:
        """Read the actor's messages. This happens once a step, so all requests see the same."""
        while not self._has_listened and self._socket.get(zmq.EVENTS) & zmq.POLLIN:
            match core_messages.parse(self._socket.recv_json()):
                case Filled(ticket):
                    self._staging.filled(ticket)
                case Freed(ticket):
                    self._outbox.free(ticket)
                case Withdrawn(key, claim):
                    self._outbox.end_claims(key, claim)
            self._empty_steps = 0
        self._has_listened = True

    def _is_ready(self, request: Request, image: MultiModalFeatureSpec) -> bool:
        if is_adapted(key := image.identifier):
            return True
        if not self._outbox.is_claimed(key):
            has_rows = self._has_rows(request, image)
            if not (has_rows or self._is_chunked):
                self._displaced.setdefault(request.request_id, set()).add(key)
            return has_rows
        has_pixels = self._outbox.has_claim(request.request_id, key)
        return has_pixels and self._outbox.promise(key, self._nbytes(_tag(request), image))

    def _has_rows(self, request: Request, image: MultiModalFeatureSpec) -> bool:
        return self._staging.has(image.identifier, self._nbytes(_tag(request), image))

    def _nbytes(self, tag: RequestTag, image: MultiModalFeatureSpec) -> int:
        return image.mm_position.get_num_embeds() * tag.width * self._dtype.itemsize

    def _lacking(self, prefill: _Prefill) -> Iterator[MultiModalFeatureSpec]:
        """The items whose embeddings the request needs from the pool."""
        displaced = self._displaced.get(prefill.request.request_id, ())
        for image in prefill.request.mm_features:
            key = image.identifier
            if is_adapted(key) or self._outbox.has_claim(prefill.request.request_id, key):
                continue
            span = image.mm_position
            done = max(0, prefill.computed - span.offset)
            is_cached = key in self._gate.cached and key not in displaced
            if done < span.length and not is_cached:
                first, end = span.get_embeds_indices_in_range(done, span.length)
                if first < end:  # a sparse span may have only separators left
                    yield image

    def _order_rows(self, scheduled: dict[str, int]) -> None:
        requests, waiting = [], set()
        for prefill in sorted(self._prefills.values(), key=lambda each: each.rank):
            request = prefill.request
            prefill.computed += scheduled.get(request.request_id, 0)
            tag, lacking = _tag(request), [*self._lacking(prefill)]
            images = [(i.identifier, self._nbytes(tag, i)) for i in lacking]
            is_fresh = prefill.is_fresh or request.status == RequestStatus.RUNNING
            for key, _ in images if is_fresh else ():
                self._outbox.end_claims(key)  # or this request would wait for another's turn
            requests.append(MissingItems(tag.caller, images, is_fresh, tag.new))
            if is_fresh and self._awaited(prefill, lacking):
                waiting.add(tag.caller)
            prefill.is_fresh = False
        old, new = self._staging.plan(requests, time.monotonic())
        orders = Slots(
            [slot.ticket for slot in old if not slot.is_filled],
            [(slot.ticket, slot.caller, slot.key, slot.runs) for slot in new],
            self._ended_waits(waiting),
        )
        if any(orders):
            self.tell_actor(orders)

    def _ended_waits(self, waiting: set[str]) -> list[tuple[str, float]]:
        """Return each caller whose wait for embeddings has just ended, with its length in seconds.

        Only the scheduler can time the waits: of all the callers that lack an item, just one is
        asked.
        """
        before, now_s = self._waiting_since_s, time.monotonic()
        self._waiting_since_s = {caller: before.get(caller, now_s) for caller in waiting}
        return [(caller, now_s - before[caller]) for caller in before.keys() - waiting]

    def shutdown(self) -> None:
        if self.role == ECConnectorRole.SCHEDULER:
            self._socket.close()
        super().shutdown()


def _tag(request: Request | NewRequestData) -> RequestTag:
    return core_messages.tag_of(request.sampling_params or request.pooling_params)
