from functools import reduce

import pytest

from raypool.protocol.training import (
    MEMORY,
    Pause,
    PauseState,
    ReleaseKvCache,
    Resume,
    Sleep,
    WakeUp,
)

ABORT, KEEP, SLEEP = Pause("abort", True), Pause("keep", True), Sleep(1, "abort", True)


@pytest.mark.parametrize(
    ("changes", "state"),
    [
        ([ABORT], PauseState(True, True)),
        ([ABORT, KEEP], PauseState(True, False)),
        ([ABORT, SLEEP], PauseState(True, True, MEMORY)),
        ([SLEEP, WakeUp(("weights",))], PauseState(True, False, frozenset(["kv_cache"]))),
        ([ABORT, SLEEP, WakeUp(("kv_cache",)), WakeUp(("weights",))], PauseState()),
        ([Sleep(0, "keep", True), WakeUp(("scheduling",))], PauseState()),
        ([KEEP, ReleaseKvCache(True), WakeUp(None)], PauseState()),
    ],
)
def test_pause_and_sleep_combine_as_in_vllm(changes, state):
    assert reduce(lambda now, change: change.after(now), changes, PauseState()) == state


def test_resuming_does_not_run_an_engine_that_has_no_memory():
    assert Resume().after(SLEEP.after(PauseState())).is_stopped
