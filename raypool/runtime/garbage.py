"""Tunes Python's garbage collector, which counts objects and is blind to their size."""

import asyncio
import gc
import weakref
from collections.abc import Iterator
from typing import NamedTuple

_YOUNG, _ALL = 1, 2
_WAITS_S = 0.2, 2, 20, 200
"""The waits between looks at finished work. A thread or a background task may still be using it."""


def collect_garbage_less() -> None:
    """Raise the GC's threshold. At the default, it takes a third of the time to import vLLM."""
    gc.set_threshold(50_000)


class _Watched(NamedTuple):
    reference: weakref.ref[object]
    nbytes: int
    waits_s: Iterator[float]


class Sweeper:
    """Runs the collector when finished work still holds more than `max_bytes`.

    An exception that passes through a task forms a cycle with the frames in its traceback. So a
    failed request is a few hundred objects of garbage, which may hold a gigabyte of files. A weak
    reference to the request tells whether such a cycle still keeps it alive.

    Validating a body leaves cycles that hold parts of the body, but not the request. They become
    garbage at once, so collecting the young generations after every `max_bytes` of work frees them.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._passed_bytes = max_bytes, 0
        self._lingering = weakref.WeakKeyDictionary[object, _Watched]()

    def expect_freed(self, finished: object, nbytes: int) -> None:
        """Note that `finished` holds `nbytes`, and should be freed any moment now."""
        self._look_later(_Watched(weakref.ref(finished), nbytes, iter(_WAITS_S)))
        self._passed_bytes += nbytes
        if self._passed_bytes > self._max_bytes:
            self._passed_bytes = 0
            gc.collect(_YOUNG)

    def _look_later(self, watched: _Watched) -> None:
        if wait_s := next(watched.waits_s, None):
            asyncio.get_running_loop().call_later(wait_s, self._look, watched)

    def _look(self, watched: _Watched) -> None:
        if (finished := watched.reference()) is None:
            return
        self._lingering[finished] = watched
        del finished
        for generation in (_YOUNG, _ALL):  # the first takes far less time, and often suffices
            if sum(each.nbytes for each in self._lingering.values()) <= self._max_bytes:
                return
            gc.collect(generation)
        while self._lingering:  # these are still in use
            self._look_later(self._lingering.popitem()[1])
