"""Sends requests to the engines: picks one, streams its outputs, and retries if it dies."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from ray.actor import ActorHandle

from raypool.encoders.pickling import dumps
from raypool.engine.actor import Engine
from raypool.errors import (
    BadRequestError,
    DeadlineError,
    DiedError,
    LostError,
    MissingAdapterError,
    OverloadedError,
    PausedError,
    UnavailableError,
)
from raypool.frontend.context import RequestContext, timed
from raypool.frontend.engine_stream import EngineStream
from raypool.frontend.media import RequestMedia
from raypool.frontend.pool_client import PoolClient
from raypool.frontend.retries import Retries
from raypool.protocol.engine import Claim, EngineCache, Generation, Offer, Submission
from raypool.protocol.media import Prepared
from raypool.router.client import RouterClient
from raypool.router.policy.affinity import Affinity, Assignment, PromptOutline
from raypool.runtime.calls import detach, gather_or_cancel, submit
from raypool.runtime.channel import Channel
from raypool.runtime.streams import StreamClient

T = TypeVar("T")
_CHOICE_TIMEOUT_S = 1
_ALONE_S = 10
"""How long a front end picks engines by itself after the router has failed to answer in time.

A new router is asked at once.
"""


class _ConfinedError(Exception):
    """The router has confined the request to an engine that was not among its choices."""


class Engines:
    """A front end's client for all of the pool's engines."""

    def __init__(self, pool: PoolClient, count: int, width: int, tower_ranks: int) -> None:
        """`width` is the length of one embedding vector. `tower_ranks` is as in `EngineInfo`."""
        self._pool, self.count, self._width, self._tower_ranks = pool, count, width, tower_ranks
        self._own_view, self._alone_until_s = Affinity(), 0.0
        self._failed_router: RouterClient | None = None
        self._channels: dict[int, Channel] = {}
        self._streams: dict[ActorHandle, StreamClient] = {}

    async def generate(
        self, media: RequestMedia, generation: Generation, request: RequestContext
    ) -> AsyncGenerator[Any, None]:
        """Run a generation on an engine, and yield its outputs.

        It can be retried only before its first output. A generation that does not stream has a
        single output, so it can be retried until it ends.
        """
        pool, retries, has_output = self._pool, Retries(self._pool, generation, request), False
        unable: dict[int, MissingAdapterError] = {}
        choices_now = partial(self._choices, generation.engine, retries, unable)
        choose = partial(pool.retry, choices_now, "an engine")
        while True:
            choices, actors = await choose(), pool.roster.engines
            await retries.let_bystanders_go_first()
            try:
                async with (
                    self._assigned(choices, generation, request, retries) as assignment,
                    contextlib.aclosing(self._run(assignment, media, generation, request)) as run,
                ):
                    index = assignment.engine
                    async for output in run:
                        has_output = True
                        if output.finished and request.confined_to is not None:
                            pool.router.absolve(retries.fingerprint)
                        yield output
                return
            except _ConfinedError:
                continue
            except OverloadedError as error:
                if not pool.waits:
                    raise
                await asyncio.sleep(error.retry_after_s)
            except MissingAdapterError as error:
                unable[index] = error
            except PausedError:
                # The roster may have been stale. Retry if another engine is not paused.
                await pool.sync()
                if index in await choose():
                    raise
            except (DiedError, LostError) as error:
                await retries.recover(error, index, repr(actors.get(index)), has_output)

    async def _choices(
        self, wanted: int | None, retries: Retries, unable: Mapping[int, Exception]
    ) -> list[int]:
        """The engines that may take a request now. `unable` has those that lack its adapter."""
        if wanted is not None and wanted not in range(self.count):
            raise BadRequestError(f"data_parallel_rank {wanted} is out of range [0, {self.count})")
        allowed = retries.allowed(range(self.count) if wanted is None else [wanted])
        await self._refuse_if_stranded(allowed)
        roster = self._pool.roster
        if not (choices := [i for i in roster.engines if i in allowed and i not in roster.silent]):
            raise LostError("no engine is serving")
        if unable.keys() >= {*choices}:
            raise unable[choices[0]]
        choices = [index for index in choices if index not in unable]
        return [index for index in choices if index not in roster.paused] or choices

    async def _refuse_if_stranded(self, indices: Sequence[int]) -> None:
        """Fail at once if all these engines lack weights, which only a trainer can send."""
        pool = self._pool
        if not (pool.roster.stranded and pool.roster.stranded.keys() >= {*indices}):
            return
        await pool.sync()  # the trainer may just have sent the weights
        if pool.roster.stranded.keys() >= {*indices}:
            cause = f"engine {indices[0]} is behind, as {pool.roster.stranded[indices[0]]}"
            raise UnavailableError(f"no engine can take this request: {cause}")

    @contextlib.asynccontextmanager
    async def _assigned(
        self, choices: list[int], generation: Generation, request: RequestContext, retries: Retries
    ) -> AsyncIterator[Assignment]:
        """Assign an engine to a prompt. A request's later prompts follow its first prompt."""
        if self.count == 1:
            yield Assignment(choices[0])
            return
        is_free = generation.engine is None and request.confined_to is None
        fingerprint = retries.fingerprint if is_free else None
        async with contextlib.AsyncExitStack() as stack:
            assign = partial(self._assign, PromptOutline.of(*generation.prefix), fingerprint, stack)
            async with request.choosing_engine:
                followed = request.engine if request.engine in choices else None
                if followed is None:
                    assignment = await assign(choices)
                    request.engine = assignment.engine
            if followed is not None:
                assignment = await assign([followed])
            if assignment.is_confined:
                request.confined_to = assignment.engine
                if assignment.engine not in choices:
                    raise _ConfinedError
            try:
                yield assignment
            except (asyncio.CancelledError, GeneratorExit, DeadlineError):
                self._pool.router.note_abandoned(retries.fingerprint, assignment.engine)
                detach(self._absolve_unless_hung(retries.fingerprint, assignment.engine))
                raise

    async def _absolve_unless_hung(self, fingerprint: str, index: int) -> None:
        """Let an abandoned request run on any engine again, once its engine has ended the step."""
        try:
            is_innocent = await self._channel(index).call(Engine.survives_step)
        except DiedError as error:
            is_innocent = error.blame is None
        except UnavailableError:
            is_innocent = False
        if is_innocent:
            self._pool.router.absolve(fingerprint)

    async def _assign(
        self,
        prompt: PromptOutline,
        fingerprint: str | None,
        until: contextlib.AsyncExitStack,
        choices: list[int],
    ) -> Assignment:
        """Ask the router to pick an engine, because it sees the requests of all front ends.

        If the router does not answer, pick one here, as text requests must not depend on the
        router.
        """
        theirs, router = None, self._pool.router
        if router is not self._failed_router or time.monotonic() >= self._alone_until_s:
            try:
                async with asyncio.timeout(_CHOICE_TIMEOUT_S):
                    held = contextlib.aclosing(router.assign(choices, prompt, fingerprint))
                    theirs = await anext(await until.enter_async_context(held))
                    choices = [theirs.engine]
            except (UnavailableError, TimeoutError):
                self._failed_router, self._alone_until_s = router, time.monotonic() + _ALONE_S
        own = until.enter_context(self._own_view.assigned(choices, prompt))
        return theirs or own._replace(missing=())  # only the router knows what was evicted

    async def _run(
        self,
        assignment: Assignment,
        media: RequestMedia,
        generation: Generation,
        request: RequestContext,
    ) -> AsyncGenerator[Any, None]:
        """Start encoding a generation's media, send it to its engine, and yield its outputs."""
        # The roster may be stale, which only wastes work, as the engine asks for what it needs.
        is_adapted = generation.adapter and self._pool.roster.changes_tower(generation.adapter)
        claimed = [] if is_adapted else await self._start_encoding(assignment, media, request)
        channel = self._channel(assignment.engine)
        streams = self._stream_client(channel.actor)
        await streams.connected()
        age_s, claims = time.monotonic() - request.began_s, {i.key: claim for claim, i in claimed}
        submission = Submission(generation, self._width, media.new, age_s, claims)
        items = [item for _, item in claimed]
        receiver = EngineStream(media, channel, request.trace, generation.is_delta, items)
        del claimed, items  # or the pixels would live as long as the answer takes
        with (
            self._pool.calling_at_limit(request.began_s, receiver.end),
            streams.stream(submission, receiver),
        ):
            async with contextlib.aclosing(receiver.outputs()) as outputs:
                async for output in outputs:
                    yield output

    async def _start_encoding(
        self, assignment: Assignment, media: RequestMedia, request: RequestContext
    ) -> list[tuple[Claim, Prepared]]:
        """Queue the new items for the encoders, and return those that are left to the engine."""
        # A request that may have crashed an engine leaves its items to the encoders.
        may_encode = self._tower_ranks and request.confined_to is None
        offer = (
            Offer(assignment.engine, self._tower_ranks, assignment.tokens) if may_encode else None
        )
        with timed(request, "encode", span="start"):
            # An evicted item is as much work as a new one, and so may go to either side too.
            has_evicted = offer is not None and await media.prepare_again(assignment.missing)
            return await media.start(not has_evicted, offer)  # it waits for no embeddings

    async def abort(self, request_ids: Sequence[str] | None, only: int | None = None) -> int:
        """Abort these requests, or all, on any front end. Returns how many were running."""
        return sum(await self._on_all(lambda engine: engine.call(Engine.abort, request_ids), only))

    async def reset(self, cache: EngineCache, *flags: bool, only: int | None = None) -> bool:
        """Clear this cache on the engines. Returns whether all of them succeeded."""
        return all(await self._on_all(lambda engine: engine.call(Engine.reset, cache, flags), only))

    async def reset_all(self) -> None:
        await self._on_all(lambda engine: engine.call(Engine.reset_all))

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()
        for streams in self._streams.values():
            streams.close()

    async def _on_all(
        self, ask: Callable[[Channel], Awaitable[T]], only: int | None = None
    ) -> list[T]:
        """Call each engine, and wait until it answers or is dead: a silent one may serve again."""
        pool = self._pool

        async def one(index: int) -> list[T]:
            if index not in pool.roster.engines:  # its replacement has no requests or caches
                return []
            try:
                return [await ask(self._channel(index))]
            except UnavailableError as error:
                raise LostError(str(error)) from None

        await pool.sync()
        indices = [index for index in pool.roster.engines if only in (None, index)]
        asked = (pool.retry(partial(one, index), f"engine {index}") for index in indices)
        answers = await gather_or_cancel(asked)
        return [answer for each in answers for answer in each]

    def _channel(self, index: int) -> Channel:
        if (engine := self._pool.roster.engines.get(index)) is None:
            raise LostError("the engine has stopped serving")
        if index not in self._channels or self._channels[index].actor != engine:
            self._channels[index] = Channel(engine, "engine")
        return self._channels[index]

    def _stream_client(self, engine: ActorHandle) -> StreamClient:
        if engine not in self._streams or self._streams[engine].is_closed:
            self._streams = {actor: s for actor, s in self._streams.items() if not s.is_closed}
            self._streams[engine] = StreamClient(
                lambda after_s: submit(engine, Engine.endpoint, after_s), "engine", dumps
            )
        return self._streams[engine]
