"""The engine actor's side of a weight update. The workers' side is in `updates.py`."""

import asyncio
import os
from collections.abc import Sequence
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.v1.engine.async_llm import AsyncLLM

from raypool.errors import BadRequestError, RaypoolError
from raypool.protocol.keys import fingerprint
from raypool.protocol.training import HALF_LOADED, Checksums, WorkerCall


class WeightCalls:
    """Passes a trainer's calls to vLLM's workers, and reads the weights that the calls leave."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self.calls = 0
        """How many of a trainer's calls are running in the workers."""

    async def call(self, call: WorkerCall, place: int, needs_all: bool) -> list[Any]:
        """Run the call and return each rank's result. On `BadRequestError`, nothing was done."""
        given = call.method, [*call.args], {**call.kwargs}
        for refusal in filter(None, await self._ask("raypool_refusal", *given)):
            raise BadRequestError(refusal)
        self.calls += 1
        try:
            return await self._ask(
                "raypool_call", place, needs_all, *given, timeout_s=call.timeout_s
            )
        finally:
            self.calls -= 1

    async def checksums(self, tower_names: Sequence[str] | None) -> Checksums:
        """Return the checksums of all the weights, and of the tower's alone.

        The tower's checksum equals an encoder's only if no rank holds just a shard of the tower.
        """
        ranks = await self._ask("raypool_checksums", tower_names)
        if None in ranks:
            return HALF_LOADED
        towers = dict.fromkeys(tower for _, tower in ranks if tower)
        return Checksums(fingerprint({"ranks": ranks}), "+".join(towers))

    async def tower(self, tower_names: Sequence[str]) -> NDArray[np.uint8]:
        """Return the tower's bytes. They come by file, as vLLM's queues are for small answers."""
        with TemporaryFile() as file:
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            await self._ask("raypool_write_tower", tower_names, path)
            return await asyncio.to_thread(np.fromfile, file, np.uint8)

    async def _ask(self, method: str, *args: Any, timeout_s: float | None = None) -> list[Any]:
        ranks = await self._llm.collective_rpc("raypool_answer", timeout_s, (method, *args))
        for answered, _, error in ranks:
            if answered != method:
                raise RaypoolError("a worker's answers are out of step, since a call timed out")
            if error:
                raise RaypoolError(error)
        return [result for _, result, _ in ranks]
