"""The client's class, which has a blocking and an async method for each call."""

import os
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from raypool_client import calls
from raypool_client.transport import Steps, Transport

P = ParamSpec("P")
T = TypeVar("T")


def _both(
    call: Callable[P, Steps[T]],
) -> tuple[
    Callable[Concatenate["Client", P], T],
    Callable[Concatenate["Client", P], Coroutine[Any, Any, T]],
]:
    def waiting(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._transport.run(call(*args, **kwargs))

    async def awaiting(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._transport.run_async(call(*args, **kwargs))

    waiting.__doc__ = awaiting.__doc__ = call.__doc__
    return waiting, awaiting


class Client:
    """Calls a pool at its URL. It can be pickled, and shared by threads and event loops.

    The API key is `RAYPOOL_API_KEY` by default. A call waits up to `timeout_s` for room in a full
    pool, and as long again for its answer.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        timeout_s: float = 3600,
    ) -> None:
        root = url.rstrip("/").removesuffix("/v1")
        self._transport = Transport(root, api_key or os.environ.get("RAYPOOL_API_KEY"), timeout_s)

    def engine(self, index: int) -> "Client":
        """A client of one engine, whose workers are ranked as in a separate server."""
        own = self._transport
        return Client(f"{own.url}/engines/{index}", own.api_key, own.timeout_s)

    chat, chat_async = _both(calls.chat)
    render, render_async = _both(calls.render)
    generate, generate_async = _both(calls.generate)
    encode, encode_async = _both(calls.encode)
    stats, stats_async = _both(calls.stats)
    reset_cache, reset_cache_async = _both(calls.reset_cache)
    pause, pause_async = _both(calls.pause)
    resume, resume_async = _both(calls.resume)
    is_paused, is_paused_async = _both(calls.is_paused)
    sleep, sleep_async = _both(calls.sleep)
    wake_up, wake_up_async = _both(calls.wake_up)
    release_kv_cache_memory, release_kv_cache_memory_async = _both(calls.release_kv_cache_memory)
    get_world_size, get_world_size_async = _both(calls.get_world_size)
    collective_rpc, collective_rpc_async = _both(calls.collective_rpc)
    init_weight_transfer_engine, init_weight_transfer_engine_async = _both(
        calls.init_weight_transfer_engine
    )
    shutdown_weight_transfer_engine, shutdown_weight_transfer_engine_async = _both(
        calls.shutdown_weight_transfer_engine
    )
    start_weight_update, start_weight_update_async = _both(calls.start_weight_update)
    update_weights, update_weights_async = _both(calls.update_weights)
    finish_weight_update, finish_weight_update_async = _both(calls.finish_weight_update)
    get_weight_version, get_weight_version_async = _both(calls.get_weight_version)
    update_weight_version, update_weight_version_async = _both(calls.update_weight_version)
    reset_prefix_cache, reset_prefix_cache_async = _both(calls.reset_prefix_cache)
    reset_mm_cache, reset_mm_cache_async = _both(calls.reset_mm_cache)
    reset_encoder_cache, reset_encoder_cache_async = _both(calls.reset_encoder_cache)
    load_lora_adapter, load_lora_adapter_async = _both(calls.load_lora_adapter)
    unload_lora_adapter, unload_lora_adapter_async = _both(calls.unload_lora_adapter)
