"""A front end's client for a trainer's calls, used by both vLLM's routes and `Pool`'s methods."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

from raypool.errors import BadRequestError
from raypool.frontend.pool_client import PoolClient
from raypool.protocol.training import (
    Adapter,
    Pause,
    PauseChange,
    PauseMode,
    PauseState,
    ReleaseKvCache,
    Resume,
    Sleep,
    WakeUp,
    WorkerCall,
)
from raypool.storage.model_files import local_or_hub
from raypool.supervisor.actor import Supervisor
from raypool.training.api import Training
from raypool.vllm_compat.names import Method

# `raypool.pool` imports this module, and imports vLLM only while the actors start.
if TYPE_CHECKING:
    from raypool.frontend.engines import Engines
    from raypool.frontend.vllm.prompts import Prompts

T = TypeVar("T")
Args = TypeVarTuple("Args")


@dataclass(frozen=True)
class TrainerClient:
    """Sends a trainer's calls to `Training`, which runs in the supervisor."""

    pool: PoolClient
    engines: "Engines"
    prompts: "Prompts"
    is_base_model: Callable[[str], bool]
    engine: int | None = None
    """The index of the engine that the calls are for, or `None` for all engines."""

    async def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Pause generation. `mode` aborts, waits for, or keeps the running requests.

        Only `keep` queues new requests.
        """
        await self._change_pause(Pause(mode, clear_cache))

    async def resume(self) -> None:
        await self._change_pause(Resume())

    async def is_paused(self) -> bool:
        """Whether any engine is paused or asleep."""
        return any(pause.is_stopped for pause in await self._ask(Training.pauses, self.engine))

    async def sleep(
        self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True
    ) -> None:
        """Pause, and free GPU memory. Level 1 moves the weights to the host, and 2 drops them."""
        await self._change_pause(Sleep(level, mode, reset_connector))

    async def release_kv_cache_memory(self, reset_connector: bool = True) -> None:
        await self._change_pause(ReleaseKvCache(reset_connector))

    async def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Restore `weights`, `kv_cache` or both. Returns whether all is awake, and so resumed."""
        listed = None if tags is None else (tags,) if isinstance(tags, str) else (*tags,)
        return not any(pause.asleep for pause in await self._change_pause(WakeUp(listed)))

    async def get_world_size(self, include_dp: bool = True) -> int:
        """The number of workers that a call reaches, or without `include_dp`, of one engine."""
        engines = len(await self._ask(Training.pauses, self.engine))
        each = self.prompts.require_engine().world_size
        return each * engines if include_dp else each

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,  # noqa: ASYNC109
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Call a method of vLLM's workers, or of their extension. The results are in rank order."""
        if not isinstance(method, str) or not isinstance(kwargs, Mapping | None):
            raise BadRequestError("method must be a name, and kwargs a mapping")
        return await self._ask(
            Training.call_workers, WorkerCall(method, args, kwargs or {}, timeout, self.engine)
        )

    async def init_weight_transfer_engine(self, init_info: Mapping[str, Any]) -> None:
        await self.collective_rpc(Method.INIT, kwargs={"init_info": init_info})

    async def shutdown_weight_transfer_engine(self) -> None:
        await self.collective_rpc(Method.SHUTDOWN)

    async def start_weight_update(self) -> None:
        await self.collective_rpc(Method.START)

    async def start_draft_weight_update(self) -> None:
        await self.collective_rpc(Method.START_DRAFT)

    async def update_weights(self, update_info: Any) -> None:
        """Load new weights. `update_info` is the transport's fields, or a list of them by rank."""
        await self.collective_rpc(Method.UPDATE, kwargs={"update_info": update_info})

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Finish the update. Returns once the encoders have the new tower and caches are clear."""
        finish = WorkerCall(Method.FINISH, engine=self.engine, version=weight_version)
        await self._ask(Training.call_workers, finish)

    async def get_weight_version(self) -> str:
        return await self._ask(Training.version)

    async def update_weight_version(self, new_version: str) -> None:
        await self._ask(Training.set_version, new_version)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        flags = reset_running_requests, reset_connector
        return await self.engines.reset("prefix", *flags, only=self.engine)

    async def reset_mm_cache(self) -> None:
        await self.engines.reset("mm", only=self.engine)

    async def reset_encoder_cache(self) -> None:
        """Clear the engines' encoder caches. The pool's cache keeps its embeddings."""
        await self.engines.reset("encoder", only=self.engine)

    async def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        load_inplace: bool = False,
        is_3d_lora_weight: bool = False,
    ) -> None:
        """Load an adapter on every engine. A request can then name it as its `model`."""
        if self.is_base_model(lora_name):
            raise BadRequestError(f"The lora adapter '{lora_name}' conflicts with a base model.")
        adapter = Adapter(lora_name, local_or_hub(os.fspath(lora_path)), None, is_3d_lora_weight)
        await self._ask(Training.load_adapter, adapter, load_inplace, self.engine is not None)
        await self.pool.sync()

    async def unload_lora_adapter(self, lora_name: str) -> None:
        await self._ask(Training.unload_adapter, lora_name, self.engine is not None)
        await self.pool.sync()

    async def server_info(self, config_format: str) -> bytes:
        return await self._ask(Training.server_info, config_format, self.engine)

    async def _change_pause(self, change: PauseChange) -> list[PauseState]:
        pauses = await self._ask(Training.change_pause, change, self.engine)
        await self.pool.sync()
        return pauses

    async def _ask(self, method: Callable[[Training, *Args], Awaitable[T]], *args: *Args) -> T:
        return await self.pool.ask(Supervisor.train, method, args)
