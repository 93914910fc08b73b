"""The timeout on a request's wait for preprocessors or encoders.

Work is admitted on an estimate of its cost, so a long wait alone is not a failure. A wait fails
once the workers have finished nothing, for any request, in `recovery.wait_timeout_s`.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from raypool.errors import gave_up_waiting


@asynccontextmanager
async def unless_stalled(
    what: str, limit_s: float, progress: Callable[[], object], is_excused: Callable[[], bool]
) -> AsyncIterator[None]:
    """End the block with a `DeadlineError` if `progress` stays the same for `limit_s`.

    A period does not count if the workers had a reason to stand still at its start or its end.
    """
    loop = asyncio.get_running_loop()
    deadline = asyncio.timeout(None)
    timer: asyncio.TimerHandle

    def check(before: object, was_excused: bool) -> None:
        nonlocal timer
        if progress() == before and not was_excused and not is_excused():
            deadline.reschedule(0)
        else:
            timer = loop.call_later(limit_s, check, progress(), is_excused())

    timer = loop.call_later(limit_s, check, progress(), is_excused())
    try:
        async with deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise gave_up_waiting(what, limit_s) from None
    finally:
        timer.cancel()
