"""An engine's LoRA adapters. Those that leave the tower alone share the pool's embeddings."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from vllm.lora.utils import get_adapter_absolute_path
from vllm.v1.engine.async_llm import AsyncLLM

from raypool.engine.vllm.adapter_checks import first_fault
from raypool.errors import BadRequestError, MissingAdapterError, describe, error_for
from raypool.protocol.engine import Generation
from raypool.protocol.keys import digest, fingerprint
from raypool.protocol.training import Adapter
from raypool.storage.adapter_copies import AdapterCopies, AdapterFiles, read_adapter_files
from raypool.vllm_compat.args import lora_request

_GRACE_S = 1
"""The delay before an unused adapter is deleted.

vLLM may tell its core that a request has ended a moment after it has told the request's caller.
"""


class EngineAdapters:
    """The adapters that one engine serves, and its own copies of their files.

    vLLM reads an adapter again whenever its cache has evicted it, in the middle of a step, where an
    error ends the engine. So vLLM is only ever given the path of a copy. Each load has its own id
    and copy, which stay until the last request that uses them has ended.
    """

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self._copies = AdapterCopies()
        self._copied: set[int] = set()
        self._served: dict[str, Adapter] = {}
        self._lacking: dict[str, str] = {}
        self._changing_tower: set[int] = set()
        self._requests = Counter[int]()
        self._retired: set[int] = set()
        self._deleting: set[asyncio.Task[None]] = set()

    async def copy(self, adapter: Adapter, files: AdapterFiles | None = None) -> str:
        """Copy the given files, or else the files at the adapter's path. Return their digest."""
        if files is None:
            files = await asyncio.to_thread(_read, adapter)
        folder = self._copies.folder(adapter.id)
        self._copied.add(adapter.id)
        try:
            await asyncio.to_thread(self._copies.write, adapter.id, files)
        except OSError as error:
            cause = f"adapter {adapter.name!r}: it cannot be copied to {folder}: {describe(error)}"
            raise error_for(500, cause) from None
        digests = {name: await asyncio.to_thread(digest, each) for name, each in files.items()}
        return fingerprint({"files": digests, "is_3d": adapter.is_3d_lora_weight})

    async def files(self, adapter: Adapter) -> AdapterFiles:
        return await asyncio.to_thread(self._copies.read, adapter.id)

    async def load(self, adapter: Adapter) -> bool:
        """Load the adapter's copy on every rank, and return whether it changes the tower.

        Raise if any part of it would not be applied.
        """
        own = self._with_own_path(adapter)
        ranks = await self._llm.collective_rpc("raypool_load_adapter", args=(asdict(own),))
        if fault := first_fault(ranks):
            cause = fault.replace(own.path, adapter.path)
            raise BadRequestError(f"adapter {adapter.name!r}: {cause}")
        if any(rank["changes_tower"] for rank in ranks):
            self._changing_tower.add(adapter.id)
        return adapter.id in self._changing_tower

    def serve(self, adapters: Sequence[Adapter], lacking: dict[str, str]) -> None:
        """Serve these loaded adapters to new requests, and retire every other copy.

        `lacking` has the pool's other adapters by name, each with the reason why this engine lacks
        it.
        """
        self._served = {adapter.name: adapter for adapter in adapters}
        self._lacking = lacking
        kept = {adapter.id for adapter in adapters}
        self._retired |= self._copied - kept
        self._retired -= kept
        self._copied = kept
        self._delete_unused()

    @contextmanager
    def applied(self, generation: Generation) -> Iterator[Generation]:
        """Yield the generation with its adapter applied, and keep the adapter's copy meanwhile.

        The adapter is looked up by name, because the front end may not know of its latest load.
        """
        if (name := generation.adapter) is None:
            yield generation
            return
        if name in self._lacking:
            raise MissingAdapterError(self._lacking[name])
        if (adapter := self._served.get(name)) is None:
            raise error_for(404, f"The model `{name}` does not exist.", "model")
        # Salt the cache for each load. A KV connector's store may know an adapter only by its name,
        # which stays the same after a reload.
        own = generation.prompt.get("cache_salt")
        salt = fingerprint({"files": adapter.digest, "load": adapter.id, "salt": own})
        prompt = generation.prompt | {"cache_salt": salt}
        options = generation.options | {"lora_request": lora_request(self._with_own_path(adapter))}
        self._requests[adapter.id] += 1
        try:
            yield replace(generation, prompt=prompt, options=options)
        finally:
            self._requests[adapter.id] -= 1
            self._delete_unused()

    def changing_tower(self, generation: Generation) -> Adapter | None:
        """The adapter that `applied` has just given this generation, if it changes the tower."""
        adapter = None if generation.adapter is None else self._served[generation.adapter]
        return adapter if adapter and adapter.id in self._changing_tower else None

    def close(self) -> None:
        for task in self._deleting:
            task.cancel()
        self._copies.close()

    def _with_own_path(self, adapter: Adapter) -> Adapter:
        return replace(adapter, path=str(self._copies.folder(adapter.id)))

    def _delete_unused(self) -> None:
        for adapter_id in [each for each in self._retired if not self._requests[each]]:
            self._retired.remove(adapter_id)
            del self._requests[adapter_id]
            task = asyncio.create_task(self._delete(adapter_id))
            self._deleting.add(task)
            task.add_done_callback(self._deleting.discard)

    async def _delete(self, adapter_id: int) -> None:
        await asyncio.sleep(_GRACE_S)
        # The core answers this only after the steps that may still use the adapter.
        with suppress(Exception):  # a dead core needs no files
            await self._llm.remove_lora(adapter_id)
        if adapter_id not in self._copied:  # a failed load may have been retried since
            self._changing_tower.discard(adapter_id)
            self._copies.delete(adapter_id)


def _read(adapter: Adapter) -> AdapterFiles:
    about = f"adapter {adapter.name!r}"
    try:
        return read_adapter_files(Path(get_adapter_absolute_path(adapter.path)))
    except FileNotFoundError:
        raise error_for(404, f"{about}: No adapter found for {adapter.path}") from None
    except Exception as error:
        raise BadRequestError(f"{about}: {describe(error)}") from None
