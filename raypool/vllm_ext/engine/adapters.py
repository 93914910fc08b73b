"""An engine's LoRA adapters. They change the language model alone, so all share the same rows."""

from dataclasses import asdict, replace
from typing import Any

import torch
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.utils import get_adapter_absolute_path
from vllm.v1.engine.async_llm import AsyncLLM

from raypool.core.keys import fingerprint
from raypool.errors import describe, error_for
from raypool.storage.model_files import folder_digests
from raypool.types import Adapter, Generation
from raypool.vllm_ext import private
from raypool.vllm_ext.config.args import lora_request
from raypool.vllm_ext.weights import tower_modules


class Adapters:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self._loaded: dict[str, Adapter] = {}

    async def inspect(self, adapter: Adapter) -> str:
        """The digest of its files on this node. Raises if the model cannot take it."""
        ranks = await self._llm.collective_rpc("raypool_inspect_adapter", args=(asdict(adapter),))
        for rank in ranks:
            if "cause" in rank:
                raise error_for(rank["status"], f"adapter {adapter.name!r}: {rank['cause']}")
        return ranks[0]["digest"]

    async def add(self, adapter: Adapter) -> None:
        request = lora_request(adapter)
        request.load_inplace = True
        await self._llm.add_lora(request)
        self._loaded[adapter.name] = adapter

    def remove(self, name: str) -> None:
        """As in vLLM, running requests finish with it, and its slot goes to a later one."""
        self._loaded.pop(name, None)

    def applied(self, generation: Generation) -> Generation:
        """With the adapter that has its name now, which a front end may not have heard of yet."""
        if (name := generation.adapter) is None:
            return generation
        if (adapter := self._loaded.get(name)) is None:
            raise error_for(404, f"The model `{name}` does not exist.", "model")
        # vLLM's prefix cache knows an adapter by name and path, which a reload may leave the same.
        own = generation.prompt.get("cache_salt")
        salt = fingerprint({"files": adapter.digest, "load": adapter.load, "salt": own})
        options = generation.options | {"lora_request": lora_request(adapter)}
        return replace(generation, prompt=generation.prompt | {"cache_salt": salt}, options=options)


def inspect_adapter(model_runner: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """In a worker, from which an error would arrive as mere text."""
    adapter = Adapter(**fields)
    try:
        weights = private.read_adapter(model_runner.lora_manager, lora_request(adapter)).loras
    except LoRAAdapterNotFoundError:
        return {"status": 404, "cause": f"No adapter found for {adapter.path}"}
    except Exception as error:
        return {"status": 400, "cause": describe(error)}
    towers = tuple(f"{name}." for name in tower_modules(model_runner.get_model()))
    for name, layer in weights.items():
        # PEFT's usual targets match the tower's layers too, which stay at zero unless trained.
        if f"{name}.".startswith(towers) and torch.any(layer.lora_b):
            cause = f"it changes {name}, and adapters of the tower or its projector are not "
            return {"status": 400, "cause": f"{cause}supported; merge it and update the weights"}
    files = folder_digests(get_adapter_absolute_path(adapter.path))
    return {"digest": fingerprint({"files": files, "is_3d": adapter.is_3d_lora_weight})}
