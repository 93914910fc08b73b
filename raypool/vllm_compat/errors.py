"""Translates vLLM's errors into raypool's, with the status and message of `vllm serve`."""

import logging
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import GracefulHTTPError, MaxQueuedTokensError, QueueOverflowError
from vllm.v1.engine.exceptions import EngineDeadError

from raypool.errors import BadRequestError, DiedError, OverloadedError, RaypoolError, error_for

logger = logging.getLogger(__name__)
HALF_A_CHARACTER = "the text has half of a character; cut it only between whole ones"


class PoolError(GracefulHTTPError):
    """A wrapper that carries a raypool error through vLLM's handlers, with its HTTP status."""

    def __init__(self, error: RaypoolError) -> None:
        super().__init__(str(error), HTTPStatus(error.status))
        self.error = error


def hide_pool_tracebacks() -> None:
    """Stop vLLM from logging a traceback for each `PoolError`, as an error like a 429 is no bug."""
    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(_is_not_the_pools)


def _is_not_the_pools(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], PoolError))


def from_response(response: ErrorResponse) -> RaypoolError:
    error = response.error
    if "surrogates not allowed" in error.message:  # raised wherever the text is first encoded
        return BadRequestError(f"{HALF_A_CHARACTER} ({error.message})", param=error.param)
    return error_for(error.code, error.message, error.param)


@contextmanager
def translated(within: str = "", is_dead: Callable[[], bool] = bool) -> Iterator[None]:
    """Within this block, raise the errors of vLLM, FastAPI and pydantic as raypool's.

    `within` is the path of the field that pydantic is validating, if not the whole request.
    """
    try:
        yield
    except RaypoolError:
        raise
    except PoolError as carrier:
        raise carrier.error from None
    except HTTPException as error:
        raise error_for(error.status_code, str(error.detail)) from None
    except ValidationError as error:
        raise _invalid(error.errors(include_input=False), within) from None
    except RequestValidationError as error:  # FastAPI begins each path with "body" or "query"
        raise _invalid([p | {"loc": p["loc"][1:]} for p in error.errors()], within) from None
    except (QueueOverflowError, MaxQueuedTokensError) as error:
        raise OverloadedError(str(error)) from None
    except RecursionError:
        raise BadRequestError("the request is nested too deeply") from None
    except Exception as error:
        if isinstance(error, EngineDeadError) or is_dead():
            raise DiedError("the engine's core process has died") from error
        translation = from_response(create_error_response(error))
        if translation.status == 500:
            logger.exception("A request failed inside vLLM")
        raise translation from error


async def checked(handling: Awaitable[Any]) -> Any:
    """Await one of vLLM's handlers and raise any error. They raise some, and return others."""
    with translated():
        response = await handling
    if isinstance(response, ErrorResponse):
        raise from_response(response)
    return response


def _invalid(problems: Sequence[Any], within: str) -> BadRequestError:
    """Turn pydantic's validation errors into one short error.

    A union reports one failure per member, each under a path that names the member. Those names are
    dropped, and equal lines are merged.
    """

    def path(location: tuple[int | str, ...]) -> str:
        steps = (within, *map(str, location))
        return ".".join(step for step in steps if re.fullmatch("[a-z0-9_.]+", step))

    lines = dict.fromkeys(f"{path(p['loc']) or 'request'}: {p['msg']}" for p in problems)
    return BadRequestError("; ".join([*lines][:3]), param=path(problems[0]["loc"]) or None)
