"""The methods of a `Pool` that are for trainers. Each is one of vLLM's routes, sync and async."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from raypool.errors import UnavailableError
from raypool.frontend.training import Controls

P = ParamSpec("P")
T = TypeVar("T")


def _both(
    method: Callable[Concatenate[Controls, P], Coroutine[None, None, T]],
) -> tuple[
    Callable[Concatenate["TrainerCalls", P], T],
    Callable[Concatenate["TrainerCalls", P], Coroutine[Any, Any, T]],
]:
    @wraps(method)
    def waiting(self: "TrainerCalls", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._wait(method(self._controls, *args, **kwargs))

    @wraps(method)
    async def awaiting(self: "TrainerCalls", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._submit(method(self._controls, *args, **kwargs)))

    return waiting, awaiting


class TrainerCalls:
    """To all of a pool's engines, or to one. It can be the client of vLLM's trainer engines."""

    def __init__(self, controls: Controls, loop: asyncio.AbstractEventLoop) -> None:
        self._controls, self._loop = controls, loop

    pause, pause_async = _both(Controls.pause)
    resume, resume_async = _both(Controls.resume)
    is_paused, is_paused_async = _both(Controls.is_paused)
    is_sleeping, is_sleeping_async = _both(Controls.is_paused)
    sleep, sleep_async = _both(Controls.sleep)
    wake_up, wake_up_async = _both(Controls.wake_up)
    release_kv_cache_memory, release_kv_cache_memory_async = _both(Controls.release_kv_cache_memory)
    get_world_size, get_world_size_async = _both(Controls.get_world_size)
    collective_rpc, collective_rpc_async = _both(Controls.collective_rpc)
    init_weight_transfer_engine, init_weight_transfer_engine_async = _both(
        Controls.init_weight_transfer_engine
    )
    shutdown_weight_transfer_engine, shutdown_weight_transfer_engine_async = _both(
        Controls.shutdown_weight_transfer_engine
    )
    start_weight_update, start_weight_update_async = _both(Controls.start_weight_update)
    start_draft_weight_update, start_draft_weight_update_async = _both(
        Controls.start_draft_weight_update
    )
    update_weights, update_weights_async = _both(Controls.update_weights)
    finish_weight_update, finish_weight_update_async = _both(Controls.finish_weight_update)
    get_weight_version, get_weight_version_async = _both(Controls.get_weight_version)
    update_weight_version, update_weight_version_async = _both(Controls.update_weight_version)
    reset_prefix_cache, reset_prefix_cache_async = _both(Controls.reset_prefix_cache)
    reset_mm_cache, reset_mm_cache_async = _both(Controls.reset_mm_cache)
    reset_encoder_cache, reset_encoder_cache_async = _both(Controls.reset_encoder_cache)
    load_lora_adapter, load_lora_adapter_async = _both(Controls.load_lora_adapter)
    unload_lora_adapter, unload_lora_adapter_async = _both(Controls.unload_lora_adapter)

    def _submit(self, work: Coroutine[None, None, T]) -> Future[T]:
        if self._loop.is_closed():
            work.close()
            raise UnavailableError("the pool is closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, work: Coroutine[None, None, T]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this frees the request's work
