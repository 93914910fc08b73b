from functools import reduce

import pytest

from raypool.protocol.training import MEMORY, Pause, ReleaseKvCache, Rest, Resume, Sleep, WakeUp

ABORT, KEEP, SLEEP = Pause("abort", True), Pause("keep", True), Sleep(1, "abort", True)


@pytest.mark.parametrize(
    ("changes", "rest"),
    [
        ([ABORT], Rest(True, True)),
        ([ABORT, KEEP], Rest(True, False)),
        ([ABORT, SLEEP], Rest(True, True, MEMORY)),
        ([SLEEP, WakeUp(("weights",))], Rest(True, False, frozenset(["kv_cache"]))),
        ([ABORT, SLEEP, WakeUp(("kv_cache",)), WakeUp(("weights",))], Rest()),
        ([Sleep(0, "keep", True), WakeUp(("scheduling",))], Rest()),
        ([KEEP, ReleaseKvCache(True), WakeUp(None)], Rest()),
    ],
)
def test_pause_and_sleep_combine_as_in_vllm(changes, rest):
    assert reduce(lambda now, change: change.after(now), changes, Rest()) == rest


def test_resuming_does_not_run_an_engine_that_has_no_memory():
    assert Resume().after(SLEEP.after(Rest())).is_resting
