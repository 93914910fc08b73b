"""vLLM's errors as raypool's, with the status and the words that `vllm serve` would give."""

import logging
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import MaxQueuedTokensError, QueueOverflowError
from vllm.v1.engine.exceptions import EngineDeadError

from raypool.errors import (
    BadRequestError,
    OverloadedError,
    RaypoolError,
    UnavailableError,
    error_for,
)

logger = logging.getLogger(__name__)


def from_response(response: ErrorResponse) -> RaypoolError:
    return error_for(response.error.code, response.error.message, response.error.param)


@contextmanager
def translated(within: str = "", is_dead: Callable[[], bool] = bool) -> Iterator[None]:
    """`within` is the path of the field that pydantic is validating, if not the whole request."""
    try:
        yield
    except RaypoolError:
        raise
    except ValidationError as error:
        raise _invalid(error, within) from None
    except (QueueOverflowError, MaxQueuedTokensError) as error:
        raise OverloadedError(str(error)) from None
    except RecursionError:
        raise BadRequestError("the request is nested too deeply") from None
    except Exception as error:
        if isinstance(error, EngineDeadError) or is_dead():
            raise UnavailableError("the engine's core process has died") from error
        translation = from_response(create_error_response(error))
        if translation.status == 500:
            logger.exception("A request failed inside vLLM")
        raise translation from error


async def checked(handling: Awaitable[Any]) -> Any:
    """What one of vLLM's handlers answers. They raise some errors and return others."""
    with translated():
        response = await handling
    if isinstance(response, ErrorResponse):
        raise from_response(response)
    return response


def _invalid(error: ValidationError, within: str) -> BadRequestError:
    """A union reports one failure per member, each under a path that names the member."""

    def path(location: tuple[int | str, ...]) -> str:
        steps = (within, *map(str, location))
        return ".".join(step for step in steps if re.fullmatch("[a-z0-9_.]+", step))

    problems = error.errors(include_input=False)
    lines = dict.fromkeys(f"{path(p['loc']) or 'request'}: {p['msg']}" for p in problems)
    return BadRequestError("; ".join([*lines][:3]), param=path(problems[0]["loc"]) or None)
