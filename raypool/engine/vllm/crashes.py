"""Tells each request of a crashed engine whether it may have been the cause."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from raypool.engine.vllm.controller import EngineController
from raypool.engine.vllm.core_messages import CoreSocket, tag_of
from raypool.engine.vllm.region_writer import RegionWriter
from raypool.errors import DiedError, LostError, UnavailableError
from raypool.protocol.engine import Generation
from raypool.router.policy.blame import Blame, Progress, share_blame


@dataclass(frozen=True)
class _Request:
    request_id: str
    began_s: float


class CrashWatch:
    """Tracks an engine's requests, and decides when it dies which of them may be the cause."""

    def __init__(
        self,
        llm: AsyncLLM,
        core: CoreSocket,
        region_writer: RegionWriter,
        controller: EngineController,
    ) -> None:
        self._core = core
        self._llm, self._region_writer, self._controller = llm, region_writer, controller
        self._requests: dict[str, _Request] = {}
        self._blame: dict[str, Blame] | None = None
        self._last_left_s = 0.0
        self._cause = "the engine's core process has died"

    @contextmanager
    def watching(self, generation: Generation) -> Iterator[None]:
        """Within this block, a crash raises a `DiedError` with the request's share of the blame."""
        if self._llm.errored or self._blame is not None:
            raise LostError(self._cause)
        caller = tag_of(generation.params).caller
        self._requests[caller] = _Request(generation.request_id, time.monotonic())
        try:
            yield
        except UnavailableError as error:
            if self._blame is None and self._llm.errored:
                self._core.drain()  # to learn which requests its last step began
                self._blame = self._judge(time.monotonic())
            if self._blame and caller in self._blame:
                raise DiedError(self._cause, self._blame[caller]) from error
            raise
        finally:
            del self._requests[caller]
            self._last_left_s = time.monotonic()

    def before_closing(self, stuck_since_s: float | None) -> None:
        """If the core is stuck, blame and fail its requests. Other shutdowns blame no request."""
        if self._blame is not None or self._llm.errored:
            return
        if stuck_since_s is None or _is_any_child_stopped():
            self._blame = {}
            return
        self._cause = "the engine was stuck in a step"
        self._blame = self._judge(stuck_since_s)
        self._llm.output_processor.propagate_error(EngineDeadError())

    def _judge(self, before_s: float) -> dict[str, Blame]:
        if self._controller.is_paused:
            return {}
        states = self._llm.output_processor.request_states.values()
        decoding = {state.external_req_id for state in states if not state.is_prefilling}
        progress: dict[str, Progress] = {}
        for caller, request in self._requests.items():
            if request.request_id in decoding:
                progress[caller] = "decoding"
            elif self._region_writer.has_started(caller):
                progress[caller] = "prefilling"
            elif request.began_s <= before_s:
                progress[caller] = "queued"
        cores = self._llm.engine_core.resources.engine_manager.processes
        if any(core.exitcode == -signal.SIGKILL for core in cores):
            # SIGKILL comes from a person, or from the kernel if a request took too much memory.
            return dict.fromkeys(progress, "possible")
        if self._last_left_s > before_s and len(progress) == 1:
            return dict.fromkeys(progress, "likely")  # another request has left during the hang
        return share_blame(progress)


def _is_any_child_stopped() -> bool:
    """Whether a child process is suspended. No request can cause a hang of that kind."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.status() == psutil.STATUS_STOPPED:
                return True
    return False
