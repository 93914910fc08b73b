"""Whether and where a request runs again after its engine has died."""

import asyncio
import logging
import random
from collections.abc import Sequence
from functools import cached_property

from raypool.errors import DiedError, LostError, RaypoolError, UnavailableError
from raypool.frontend.context import RequestContext
from raypool.frontend.pool_client import PoolClient
from raypool.protocol.engine import Generation
from raypool.protocol.keys import digest
from raypool.router.policy.blame import REMEMBERED_S, Suspicion

logger = logging.getLogger(__name__)
_MAX_DEATHS = 2
_SUSPECTS_DELAY_S = 2, 10
_REFUSED = f"so the pool refuses this same request for {REMEMBERED_S // 60} minutes"


class Retries:
    """Counts one request's engine deaths, and keeps the request from spreading a crash.

    A request that may have caused a crash never goes to another engine. If the request is a likely
    cause, it fails. Otherwise it waits for that engine's replacement.
    """

    def __init__(self, pool: PoolClient, generation: Generation, request: RequestContext) -> None:
        self._pool, self._generation, self._request = pool, generation, request
        self._deaths = 0
        self._is_waiting_suspect = False

    def allowed(self, engines: Sequence[int]) -> Sequence[int]:
        """Return the engines on which the request may run, or raise if there is none."""
        roster = self._pool.roster
        if roster.suspects and self.fingerprint in roster.suspects:
            if (engine := roster.suspects[self.fingerprint]) is None:
                raise RaypoolError(f"an engine has crashed on this request, {_REFUSED}")
            self._request.confined_to = engine
            self._is_waiting_suspect |= engine not in roster.engines
        if (only := self._request.confined_to) is None:
            return engines
        if only not in engines:
            cause = f"this request may have crashed engine {only}, so it runs on no other engine"
            raise UnavailableError(cause)
        return [only]

    async def let_bystanders_go_first(self) -> None:
        """Delay a suspect at random on a new engine, so that a second crash shows its cause."""
        if self._is_waiting_suspect:
            self._is_waiting_suspect = False
            await asyncio.sleep(random.uniform(*_SUSPECTS_DELAY_S))

    async def recover(
        self, error: DiedError | LostError, engine: int, actor: str, has_output: bool
    ) -> None:
        """Prepare for another try after an engine's error, or raise the error for the client."""
        pool, request_id = self._pool, self._generation.request_id
        blame = None
        if isinstance(error, DiedError):
            self._deaths += 1
            blame = error.blame
        if blame:
            self._request.confined_to = engine
        is_suspect = blame in ("alone", "likely") or self._deaths >= _MAX_DEATHS
        if is_suspect or (blame and has_output):  # a client resends a broken stream itself
            await pool.report(Suspicion(self.fingerprint, engine, actor, blame == "alone"))
        if is_suspect or has_output or self._deaths >= pool.config.max_tries:
            logger.warning("Request %r is given up: %s", request_id, error)
            if blame == "alone":
                raise RaypoolError(f"{error} while this was its only request, {_REFUSED}")
            if is_suspect:
                cause = "this request is not tried again, as it may be the cause"
                raise UnavailableError(f"{error}; {cause}")
            raise error
        logger.warning("Request %r is tried again: %s", request_id, error)
        pool.events.count("retries")
        await pool.refresh()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the prompt and sampling parameters, which recognizes a resent request."""
        params = self._generation.params
        tokens, keys, salt = self._generation.prefix
        fields = [getattr(params, name) for name in params.__struct_fields__]
        # Python's hash of whole numbers is the same in every process.
        return digest(repr((hash(tuple(tokens)), keys, salt, fields)).encode())
