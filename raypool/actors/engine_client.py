"""A request's side of the engines: which one, and its outputs."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from raypool.actors.base import call, unwrap
from raypool.errors import BadRequestError
from raypool.types import Encoded, Generation


class EngineClient:
    def __init__(self, engines: Sequence[ActorHandle]) -> None:
        self._engines = engines
        self._running = dict.fromkeys(range(len(engines)), 0)

    async def generate(
        self, images: Sequence[Encoded], generation: Generation
    ) -> AsyncGenerator[Any, None]:
        index = self._choose(generation.engine)
        keys, rows = [image.key for image in images], [image.rows for image in images]
        outputs = self._engines[index].generate.remote(generation, keys, *rows)
        self._running[index] = self._running.pop(index) + 1  # now last, so ties take turns
        try:
            async for output in outputs:
                yield await output
        except RayError as error:
            raise unwrap(error, "engine") from None
        except BaseException:  # the client has gone
            ray.cancel(outputs)
            raise
        finally:
            self._running[index] -= 1

    def _choose(self, wanted: int | None) -> int:
        if wanted is None:
            return min(self._running, key=self._running.__getitem__)
        if wanted not in self._running:
            count = len(self._engines)
            raise BadRequestError(f"data_parallel_rank {wanted} is out of range [0, {count})")
        return wanted

    async def reset_cache(self) -> None:
        await asyncio.gather(*(call(e.reset_cache.remote(), "engine") for e in self._engines))
