"""Owns the pool's actors, starts them in order and reports on them. It is on no request's path."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import ray
from ray.actor import ActorHandle

from raypool.actors.base import call
from raypool.actors.fleet import Fleet, Member, place_when_possible
from raypool.config import Config
from raypool.core.ladder import Ladder
from raypool.core.placement import Placement
from raypool.engine.options import NO_EFFECT
from raypool.errors import ConfigError, RaypoolError, StartupError, UnavailableError
from raypool.types import Audit, EncoderInfo, EngineInfo, PoolInfo, Resolved

_STATUS_TIMEOUT_S = 10


@dataclass(frozen=True)
class Handles:
    """All that a front end needs in order to serve."""

    info: PoolInfo
    router: ActorHandle
    engines: list[ActorHandle]


class Supervisor:
    def __init__(self) -> None:
        self._fleet = Fleet()
        self._handles: Handles | None = None
        self._progress: asyncio.Queue[str | None] = asyncio.Queue()

    async def start(self, config: Config) -> AsyncIterator[str]:
        """Yields progress, and ends when the pool serves."""
        starting = asyncio.create_task(self._start(config))
        starting.add_done_callback(lambda _: self._progress.put_nowait(None))
        while line := await self._progress.get():
            yield line
        self._handles = await starting

    async def _start(self, config: Config) -> Handles:
        fleet, say = self._fleet, self._progress.put_nowait
        placement = await place_when_possible(config, say)
        say(f"Placement:\n{placement}")
        if config.cache.max_size > (store := ray.cluster_resources()["object_store_memory"]):
            say(
                f"cache.max_size exceeds Ray's object store ({store / 2**30:.1f} GiB) and may spill"
            )
        await fleet.create(placement)

        say(f"Reading {config.model}")
        first, *others = *fleet.encoders, *fleet.preprocessors, *fleet.engines
        for member in others:
            member.actor.preload.remote("raypool.engine.args")
        resolved: Resolved = await _step(first, first.actor.resolve.remote(config))
        config = resolved.config
        for name in sorted(config.engine.args.keys() & NO_EFFECT.keys()):
            say(f"{name} has no effect: {NO_EFFECT[name]}")

        reader = fleet.preprocessors[0]
        stored = config.cache.preload and await _step(
            reader, reader.actor.find_stored.remote(resolved)
        )

        if fleet.encoders:
            say(f"Loading weights in {config.engine.args['dtype']} (the first run downloads them)")
        building = asyncio.create_task(self._start_all(fleet.encoders, resolved))
        encoders: list[EncoderInfo]
        engines: list[EngineInfo]
        unbuilt: list[EncoderInfo]
        encoders, engines, unbuilt = await asyncio.gather(
            building,
            self._start_engines(resolved, placement, building),
            self._start_all(fleet.preprocessors, resolved),
        )
        encoder = min(encoders or unbuilt, key=_capacity)
        self._ladder = ladder = Ladder.choose(config.router, encoder)
        actors = [
            [member.actor for member in role] for role in (fleet.preprocessors, fleet.encoders)
        ]
        await _step(fleet.router, fleet.router.actor.start.remote(config, ladder, *actors))
        if stored:
            count = await _step(fleet.router, fleet.router.actor.warm.remote(stored, encoder.width))
            say(f"Preloaded {count} images")
        engine = min(engines, key=lambda info: info.max_model_len, default=None)
        info = PoolInfo(resolved, encoder, engine)
        return Handles(info, fleet.router.actor, [member.actor for member in fleet.engines])

    async def _start_one(self, member: Member, *args: object) -> Any:
        info = await _step(member, member.actor.start.remote(*args))
        self._progress.put_nowait(f"{member.name} is ready")
        return info

    async def _start_all(self, members: Iterable[Member], resolved: Resolved) -> list[Any]:
        return await asyncio.gather(*(self._start_one(member, resolved) for member in members))

    async def _start_engines(
        self, resolved: Resolved, placement: Placement, encoders_built: Awaitable[object]
    ) -> list[EngineInfo]:
        async def start(index: int, engine: Member) -> EngineInfo:
            seats = zip(self._fleet.encoders, placement.encoders, strict=True)
            guests = [encoder for encoder, seat in seats if seat.beside and seat.beside[0] == index]
            if guests:
                # The engine takes what its guests leave, and vLLM's profiling fails if they move.
                await encoders_built
            shares = [await _step(guest, guest.actor.free_gpu_share.remote()) for guest in guests]
            return await self._start_one(engine, resolved, min(shares, default=1.0))

        return await asyncio.gather(*(start(*pair) for pair in enumerate(self._fleet.engines)))

    async def handles(self) -> Handles:
        if self._handles is None:
            raise UnavailableError("the pool has not finished starting")
        return self._handles

    async def audit(self, file: bytes) -> Audit:
        encoder = self._fleet.encoders[0]
        return await call(encoder.actor.audit.remote(self._ladder, file), encoder.name)

    async def stats(self) -> dict[str, Any]:
        fleet = self._fleet
        roles = [[fleet.router], fleet.preprocessors, fleet.encoders, fleet.engines]
        (router,), preprocessors, encoders, engines = await asyncio.gather(
            *(asyncio.gather(*map(_status, members)) for members in roles)
        )
        everyone = (router, *preprocessors, *encoders, *engines)
        return {
            "healthy": all(status["state"] == "ready" for status in everyone),
            "images_decoded": sum(status.get("images_decoded", 0) for status in preprocessors),
            "images_encoded": router.pop("images_encoded", None),
            "cache": router.pop("cache", None),
            "router": router,
            "preprocessors": preprocessors,
            "encoders": encoders,
            "engines": engines,
        }

    async def stop(self) -> None:
        await self._fleet.stop()


def _capacity(encoder: EncoderInfo) -> tuple[bool, int]:
    """Orders encoders so that one whose capture failed does not take the ladder from the rest."""
    return not encoder.buckets, encoder.max_batch_cost or 0


async def _step(member: Member, ref: Awaitable[Any]) -> Any:
    try:
        return await call(ref, member.name)
    except ConfigError:
        raise
    except RaypoolError as error:
        raise StartupError(f"{member.name} failed to start: {error}") from None


async def _status(member: Member) -> dict[str, Any]:
    try:
        async with asyncio.timeout(_STATUS_TIMEOUT_S):
            status = await call(member.actor.status.remote(), member.name)
    except TimeoutError:
        status = {"state": "unresponsive"}
    except RaypoolError:
        status = {"state": "dead"}
    return asdict(member.process) | {"gpus": [*member.process.gpus], "state": "ready"} | status
