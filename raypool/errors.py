"""Errors that name their cause and carry their HTTP status. All of them pickle."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from http import HTTPStatus
from typing import Any

TOWER_IS_TRAINED = (
    "a trainer has changed this pool's tower, and stored embeddings are keyed by the model that it "
    "started with; start a pool on the new weights"
)


class RaypoolError(Exception):
    """The base of raypool's errors. `param` names the request's field that is at fault."""

    status = 500

    def __init__(self, message: str, *, status: int | None = None, param: str | None = None):
        super().__init__(message)
        self.status = status or self.status
        self.param = param


class BadRequestError(RaypoolError, ValueError):
    """The request cannot be served as it is."""

    status = 400


class MarkerError(BadRequestError):
    """A prompt's markers do not match its media."""


class TransientError(BadRequestError):
    """An item could not be read now, but perhaps can be later. Clients retry a 502."""

    status = 502
    retry_after_s = 0


class UnavailableError(RaypoolError):
    """The pool cannot serve the request now. Two kinds are retried: `LostError` and `DiedError`."""

    status = 503


class LostError(UnavailableError):
    """Something that the call needs is gone, through no fault of the call. It can be made again."""

    object_id: str | None = None


class StaleError(LostError):
    """The embeddings come from another version of the tower. The front end asks for them again."""


class DiedError(UnavailableError):
    """The actor that had the call has died or hung."""

    def __init__(self, message: str, blame: str | None = None) -> None:
        super().__init__(message)
        self.blame = blame
        """How likely the call is to be the cause: a `Blame` from `router/policy/blame.py`. It is
        `None` if the call cannot be the cause, as when the actor's node was lost."""


class PausedError(RaypoolError):
    """The engine takes no requests until a trainer resumes it, or sends the weights again."""

    status = 503


class MissingAdapterError(RaypoolError):
    """One engine lacks an adapter that the pool has. The front end tries the other engines."""

    status = 503


class WakeError(RaypoolError):
    """An engine could not take its memory back, and still sleeps."""


class OverloadedError(RaypoolError):
    """The pool has more work than it admits."""

    status = 429
    retry_after_s = 1


class DeadlineError(RaypoolError):
    """A request, or one of its waits, has run out of time."""

    status = 504


class UnsupportedError(RaypoolError):
    """The request needs a feature that this pool does not have."""

    status = 501


class ConfigError(RaypoolError, ValueError):
    """The config is wrong."""


class ShortfallError(ConfigError):
    """The cluster has too few resources for the config. More nodes might help."""


class JobError(RaypoolError):
    """A batch job cannot start or go on."""


class StartupError(RaypoolError):
    """An actor failed to start."""


class GraphError(RaypoolError):
    """A graph could not be made, or its output differs from the eager tower's."""


def error_for(status: int, message: str, param: str | None = None) -> RaypoolError:
    kinds = (BadRequestError, OverloadedError, UnsupportedError, UnavailableError, DeadlineError)
    kind = next((kind for kind in (*kinds, TransientError) if kind.status == status), RaypoolError)
    return kind(message, status=status, param=param)


def gave_up_waiting(what: str, limit_s: float) -> DeadlineError:
    return DeadlineError(f"gave up waiting for {what} after recovery.wait_timeout_s ({limit_s:g})")


def error_body(error: RaypoolError) -> dict[str, Any]:
    """The JSON body of an error response, in OpenAI's shape and with vLLM's type names."""
    kind = HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.status}
    return {"error": fields}


def about_item(index: int, error: RaypoolError, modalities: Sequence[str] = ()) -> RaypoolError:
    """Prefix the error with the item at this index ("image 2: ..."), if the item can be at fault.

    The items are images unless their `modalities` are given. Each modality is counted from 1.
    """
    if isinstance(error, LostError | OverloadedError):
        return error
    *_, kind = so_far = modalities[: index + 1] or ["image"] * (index + 1)
    message = f"{kind} {so_far.count(kind)}: {error}"
    return error_for(error.status, message, error.param or "messages")


def about_prompt(name: str | None, error: RaypoolError) -> RaypoolError:
    """Prefix the error with the one of a request's prompts that is at fault ("document 3: ...")."""
    if name is None or not isinstance(error, BadRequestError):
        return error
    return error_for(error.status, f"{name}: {error}", error.param)


def describe(error: BaseException) -> str:
    """The error's message, prefixed with its type unless it is one of raypool's own errors."""
    return str(error) if isinstance(error, RaypoolError) else f"{type(error).__name__}: {error}"


def as_raypool_error(error: BaseException) -> RaypoolError:
    """Return a `RaypoolError` unchanged, and turn any other error into a 500 that describes it."""
    return error if isinstance(error, RaypoolError) else RaypoolError(describe(error))


def suggestion(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A "did you mean" clause for the end of a message. It is empty if no choice is similar."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=likeness)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
