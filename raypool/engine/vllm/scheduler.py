"""vLLM's scheduler, changed to keep long prompts from holding up streams and short requests.

It also tells the engine's actor how busy the engine is. `engine/steps.py` has the policy.
"""

import logging
import time
from collections import deque
from copy import copy
from math import inf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from raypool.engine.steps import LEAST_CHUNK, StepPlanner
from raypool.engine.vllm.core_messages import Busy

_REPORTED_S = 1
"""The actor hears that short requests keep coming only once in this time."""

# vLLM warns about any scheduler that is not its own. This one builds on whichever vLLM would use.
logging.getLogger("vllm.config.scheduler").addFilter(
    lambda record: not str(record.msg).startswith("Using custom scheduler class")
)


def use_scheduler(vllm_config: VllmConfig, has_short_steps: bool) -> None:
    """Make an engine use `PoolScheduler`. Call it after the connector's `attach`."""
    settings = vllm_config.ec_transfer_config.ec_connector_extra_config
    settings["scheduler"] = vllm_config.scheduler_config.scheduler_cls
    settings["has_short_steps"] = has_short_steps
    vllm_config.scheduler_config.scheduler_cls = create_scheduler


def create_scheduler(vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> "PoolScheduler":
    """Create the scheduler, as a subclass of the class that the engine would otherwise have."""
    theirs = copy(vllm_config.scheduler_config)
    theirs.scheduler_cls = vllm_config.ec_transfer_config.ec_connector_extra_config["scheduler"]
    base = theirs.get_scheduler_cls()
    return type(base.__name__, (PoolScheduler, base), {})(vllm_config, *args, **kwargs)


class _Step(NamedTuple):
    began_s: float
    tokens: int
    long_tokens: int


class _Limits(NamedTuple):
    tokens: int
    tokens_of_a_request: int
    """0 for no limit."""
    requests: int


class PoolScheduler(Scheduler):
    """Sizes each step, and lets short requests pass long ones in the queue."""

    max_num_scheduled_tokens: int
    max_num_active_reqs: int

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        config = self.scheduler_config
        settings = vllm_config.ec_transfer_config.ec_connector_extra_config
        can_split = config.enable_chunked_prefill and not config.disable_chunked_mm_input
        self._has_short_steps = settings["has_short_steps"] and can_split
        self._whole = _Limits(
            self.max_num_scheduled_tokens,
            config.long_prefill_token_threshold,
            self.max_num_active_reqs,
        )
        self._planner = StepPlanner()
        self._prefill_tokens: dict[str, int] = {}
        """For each request that has not finished its prefill, the tokens that it has left."""
        self._first_tokens = WeakKeyDictionary[Request, int]()
        """The tokens that each request had to prefill when it came."""
        self._long_running: list[str] = []
        """The long requests that got the last chunk, and need more."""
        self._has_yielded = False
        """Whether the latest step leaves out the long requests, in favour of a short one."""
        self._steps: deque[tuple[SchedulerOutput, _Step]] = deque(maxlen=64)
        self._ended_s, self._reported = 0.0, Busy()

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        tokens = request.num_tokens - self.kv_cache_manager.get_num_cached_tokens(request)
        self._prefill_tokens[request.request_id] = self._first_tokens[request] = tokens
        self._planner.add(request.request_id, tokens, time.monotonic())
        if not self._planner.is_long(request.request_id):
            self._pass_long_requests(request, tokens)

    def _pass_long_requests(self, request: Request, tokens: int) -> None:
        """Move a new request forward in the queue, unless clients' priorities order the queue."""
        queue = self.waiting
        if isinstance(queue, FCFSRequestQueue) and queue and queue[-1] is request:
            queue.pop()
            place = len(queue)
            while place and self._planner.let_pass(queue[place - 1].request_id, tokens):
                place -= 1
            queue.insert(place, request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self.ec_connector.rest_if_idle()
        now_s, planner = time.monotonic(), self._planner
        for name in self._prefill_tokens.keys() - self.requests.keys():
            self._end_prefill(name)
        backlog = sum(left for name, left in self._prefill_tokens.items() if planner.is_long(name))
        short_until_s = inf if any(map(_is_streaming, self.running)) else planner.short_until_s
        self._report(Busy(backlog, planner.token_s.value or 0, short_until_s))
        is_short = self._has_short_steps and backlog and now_s < short_until_s
        limits, yields = self._whole, bool(is_short) and self._should_yield()
        if yields:
            for request in self.running:
                if planner.is_long(request.request_id):  # vLLM passes over it in the next step
                    step_number = max(request.next_decode_eligible_step, self.current_step + 2)
                    request.next_decode_eligible_step = step_number
        self._has_yielded = yields
        if is_short:
            limits = self._short_limits(backlog, now_s)
            self.running.sort(key=lambda request: planner.is_long(request.request_id))
        self.max_num_scheduled_tokens, self.max_num_active_reqs = limits.tokens, limits.requests
        self.scheduler_config.long_prefill_token_threshold = limits.tokens_of_a_request
        step = super().schedule(*args, **kwargs)
        long_tokens = self._advance(step.num_scheduled_tokens)
        if step.total_num_scheduled_tokens:
            self._steps.append((step, _Step(now_s, step.total_num_scheduled_tokens, long_tokens)))
        return step

    def update_from_output(self, step: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if self._steps and self._steps[0][0] is step:
            _, (began_s, tokens, long_tokens) = self._steps.popleft()
            # With async scheduling, a step is planned while the one before it still runs.
            began_s, self._ended_s = max(began_s, self._ended_s), time.monotonic()
            self._planner.measured(self._ended_s - began_s, tokens, long_tokens)
        return super().update_from_output(step, *args, **kwargs)

    def _should_yield(self) -> bool:
        """Whether to leave the chunk out of this step, to give a short request its token sooner.

        That never happens twice in a row, so long prompts go on however many short ones come.
        """
        has_short = not all(map(self._planner.is_long, self._prefill_tokens))
        has_room = len(self.running) < self._whole.requests
        may_yield = has_short and has_room and bool(self._long_running) and not self._has_yielded
        return may_yield and self._planner.is_chunk_costly

    def _short_limits(self, backlog: int, now_s: float) -> _Limits:
        """vLLM's limits for a step with a token for each answer, and a chunk of the long prompts.

        vLLM serves running requests before new ones. The limit for one request keeps the long ones
        from taking the tokens that are meant for new short ones.
        """
        whole, prefills = self._whole, self._prefill_tokens
        under_way = [prefills[name] for name in self._long_running if name in prefills]
        sharing, least = max(1, len(under_way)), max(LEAST_CHUNK, 2 * self.prefill_chunk_alignment)
        streams = (self._first_tokens[request] for request in filter(_is_streaming, self.running))
        chunk = max(least, self._planner.short_step(backlog, streams, now_s) // sharing)
        chunk = min(chunk, whole.tokens_of_a_request or chunk)
        short = [min(n, chunk) for name, n in prefills.items() if not self._planner.is_long(name)]
        answering = sum(request.request_id not in prefills for request in self.running)
        tokens = sum(short) + answering * (1 + self.num_spec_tokens)
        tokens += 0 if self._has_yielded else sharing * chunk
        # Another long prompt begins only as the last ends, or they would all end late together.
        has_room = sum(under_way) < sharing * chunk
        requests = len(self.running) + len(short) + has_room
        return _Limits(min(tokens, whole.tokens), chunk, min(requests, whole.requests))

    def _advance(self, scheduled: dict[str, int]) -> int:
        """Record a step's prefills. Returns how many of its tokens belong to long prompts."""
        long_tokens = 0
        if not self._has_yielded:
            self._long_running = []
        for name, tokens in scheduled.items():
            request = self.requests[name]
            if name not in self._prefill_tokens:
                if not request.is_prefill_chunk:
                    continue
                self._planner.add_long(name, request.num_tokens)  # it has been preempted
            is_long = self._planner.is_long(name)
            long_tokens += is_long * tokens
            if request.is_prefill_chunk:
                self._prefill_tokens[name] = request.num_tokens - request.num_computed_tokens
                self._long_running += [name] if is_long else []
            else:
                self._end_prefill(name)
        return long_tokens

    def _end_prefill(self, request_id: str) -> None:
        del self._prefill_tokens[request_id]
        self._planner.remove(request_id)

    def _report(self, busy: Busy) -> None:
        before = self._reported
        is_later = abs(busy.short_until_s - before.short_until_s) > _REPORTED_S
        if busy.prefill_tokens != before.prefill_tokens or is_later:
            self._reported = busy
            self.ec_connector.tell_actor(busy)


def _is_streaming(request: Request) -> bool:
    """Whether a client waits for this request's next token."""
    params = request.sampling_params
    is_delta = params is not None and params.output_kind == RequestOutputKind.DELTA
    return is_delta and request.num_output_tokens > 0
