"""Whether the encoders can take on another request."""

from dataclasses import dataclass
from math import ceil, inf

from pydantic import ByteSize

from raypool.config import Config
from raypool.errors import OverloadedError
from raypool.protocol.media import Modality

_MEMORY = 0.9
_CLIPS_IN_A_FULL_QUEUE = 4
_MAX_RETRY_AFTER_S = 30
MAX_IMAGES = 4096
"""The most items that may wait. This is well under the number of requests that an ingress replica
holds, past which Ray Serve would make every request wait."""


class Ratio:
    """A moving ratio of two decaying sums, which follows the last ten or so observations."""

    def __init__(self) -> None:
        self._above = self._below = 0.0

    def add(self, above: float, below: float) -> None:
        self._above = _MEMORY * self._above + above
        self._below = _MEMORY * self._below + below

    @property
    def value(self) -> float | None:
        return self._above / self._below if self._below else None


@dataclass(frozen=True)
class Load:
    """The work that has been admitted and is not done."""

    cost: float
    nbytes: int
    encoders: int
    rate: float | None
    """The embedding tokens per second of one busy encoder, once that has been measured."""
    images: int = 0


def counted_bytes(nbytes: int, modality: Modality, max_bytes: int) -> int:
    """An item's size in the queue. A clip's is capped, so that one clip cannot fill the queue."""
    return nbytes if modality == "image" else min(nbytes, max_bytes // _CLIPS_IN_A_FULL_QUEUE)


def refusal(load: Load, config: Config, max_bytes: int) -> OverloadedError | None:
    """Return the 429 for a new request if the queue is full, and otherwise `None`.

    A request is admitted whole while there is any room, so a large one is never shut out.
    """
    rate = (load.rate or inf) * max(1, load.encoders)
    max_cost = config.router.max_queued_cost or rate * config.recovery.wait_timeout_s / 2
    if load.cost >= max_cost:
        limit = f"router.max_queued_cost ({max_cost:.0f} embedding tokens)"
    elif load.nbytes >= max_bytes:
        limit = f"router.max_queued_size ({ByteSize(max_bytes).human_readable()})"
    elif load.images >= MAX_IMAGES:
        limit = f"the limit of {MAX_IMAGES} items"
    else:
        return None
    error = OverloadedError(f"the images that wait for an encoder have reached {limit}; try later")
    # The client should retry when half of the queue has been encoded.
    error.retry_after_s = min(_MAX_RETRY_AFTER_S, max(1, ceil(load.cost / rate / 2)))
    return error
