"""Whether and where a request runs again after its engine has died."""

import logging
from collections.abc import Sequence
from functools import cached_property

from raypool.core.blame import REMEMBERED_S, Suspicion
from raypool.core.keys import digest
from raypool.errors import CrashError, LostError, RaypoolError, UnavailableError
from raypool.frontend.link import Link
from raypool.types import Generation

logger = logging.getLogger(__name__)
_MAX_DEATHS = 2
_REFUSED = f"so the pool refuses this same request for {REMEMBERED_S // 60} minutes"


class Retries:
    """One request's record of its engines' deaths. It keeps the request from spreading a crash.

    A request that may have caused a crash never goes to another engine. If it is a likely cause,
    it fails. Otherwise it waits for that engine's replacement.
    """

    def __init__(self, link: Link, generation: Generation) -> None:
        self._link, self._generation = link, generation
        self._deaths = 0
        self._confined_to: int | None = None

    def allowed(self, engines: Sequence[int]) -> Sequence[int]:
        """Those of the engines on which the request may run. It raises if there is none."""
        suspects, only = self._link.roster.suspects, self._confined_to
        if suspects and self._fingerprint in suspects:
            only = suspects[self._fingerprint]
            if only is None:
                raise RaypoolError(f"an engine has crashed on this request, {_REFUSED}")
        if only is None:
            return engines
        if only not in engines:
            cause = f"this request may have crashed engine {only}, so it runs on no other engine"
            raise UnavailableError(cause)
        return [only]

    async def recover(
        self, error: UnavailableError, engine: int, actor: str, has_output: bool
    ) -> None:
        """Prepare for another try after this actor's error, or raise what the client is told."""
        link, request_id = self._link, self._generation.request_id
        self._deaths += not isinstance(error, LostError)
        blame = error.blame if isinstance(error, CrashError) else None
        is_suspect = blame in ("alone", "likely") or self._deaths >= _MAX_DEATHS
        if is_suspect:
            await link.report(Suspicion(self._fingerprint, engine, actor, blame == "alone"))
        if is_suspect or has_output or self._deaths >= link.config.max_tries:
            logger.warning("Request %r is given up: %s", request_id, error)
            if blame == "alone":
                raise RaypoolError(f"{error} while this was its only request, {_REFUSED}")
            if is_suspect:
                cause = "this request is not tried again, as it may be the cause"
                raise UnavailableError(f"{error}; {cause}")
            raise error
        if blame:
            self._confined_to = engine
        logger.warning("Request %r is tried again: %s", request_id, error)
        link.events.count("retries")
        await link.refresh()

    @cached_property
    def _fingerprint(self) -> str:
        """The same for a request that a client sends again."""
        params = self._generation.params
        fields = [getattr(params, name) for name in params.__struct_fields__]
        return digest(repr((self._generation.prefix, fields)).encode())
