import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypool.training.state import Desired
from raypool.training.weights import (
    FINISH,
    HALF_LOADED,
    RELOAD,
    START,
    START_DRAFT,
    UPDATE,
    Checksums,
    Copy,
    Weights,
    WorkerCall,
)

BASE, LANGUAGE, TOWER = Checksums("a", "t"), Checksums("b", "t"), Checksums("c", "u")


class Rig:
    def __init__(self, engines=2, fixed_tower=None):
        self.weights, self.held = Weights(BASE, fixed_tower), {}
        self.copies, self.is_paused = [None] * engines, False
        for index in range(engines):
            self.replace(index)

    def replace(self, index):
        self.copies[index], self.held[index] = Copy(index), BASE
        return self.settle()

    def call(self, method, leaves=None, engine=None, fails=False):
        self.weights.is_addressed, call = engine is not None, WorkerCall(method, engine=engine)
        for copy in self.copies if engine is None else [self.copies[engine]]:
            copy.begin()
            assert self.settle() != "settled"
            self.held[copy.engine] = leaves or self.held[copy.engine]
        for copy in self.copies if engine is None else [self.copies[engine]]:
            copy.fail(call, "it broke") if fails else copy.succeed(call)
        return self.settle()

    def settle(self):
        copies = [*filter(None, self.copies)]
        for copy in copies:
            if copy.is_due(self.is_paused):
                copy.measure(self.held[copy.engine])
        self.weights.settle(copies)
        return self.weights.state

    @property
    def current(self):
        return [copy.engine for copy in self.copies if copy.is_current]


def test_only_a_changed_tower_has_a_new_version_but_every_whole_update_counts():
    rig = Rig()
    steps = [(LANGUAGE, ""), (TOWER, "u"), (TOWER, "u"), (BASE, "")]
    for updates, (leaves, tower) in enumerate(steps, 1):
        assert rig.call(RELOAD, leaves) == "settled"
        assert (rig.weights.updates, rig.weights.tower) == (updates, tower)
    assert rig.call("look") == rig.call("look", fails=True) == "settled"
    assert rig.weights.updates == len(steps)


def test_engines_that_are_updated_one_by_one_wait_for_the_last():
    rig = Rig()
    for method in (START, UPDATE, FINISH):
        assert rig.call(method, TOWER, engine=0) == "updating"
    assert [rig.call(method, TOWER, engine=1) for method in (START, UPDATE, FINISH)][-2:] == [
        "updating",
        "settled",
    ]
    assert [call.method for call in rig.weights.calls] == [START, UPDATE, FINISH]


def test_an_extensions_calls_in_a_pause_are_measured_once_at_its_end():
    rig = Rig()
    rig.is_paused = True
    assert rig.call("load", HALF_LOADED) == rig.call("load", TOWER) == "updating"
    rig.is_paused = False
    assert (rig.settle(), rig.weights.updates) == ("settled", 1)


@pytest.mark.parametrize("method", [RELOAD, "load"])
def test_a_failure_lasts_until_the_update_comes_again_even_if_the_engines_agree(method):
    rig = Rig()
    assert rig.call(method, LANGUAGE, fails=True) == rig.call("look") == "failed"
    assert rig.call(START_DRAFT) == rig.call(FINISH) == "failed"
    assert "it broke" in Desired(rig.weights).order(rig.copies[0]).refusal
    assert rig.call(method, TOWER, engine=1) == "failed"
    assert rig.call(method, TOWER, engine=0) == "settled"


@pytest.mark.parametrize("again", [LANGUAGE, TOWER])
def test_an_extension_can_send_again_after_another_call_has_failed(again):
    rig = Rig()
    rig.is_paused = True
    rig.call("load", LANGUAGE)
    assert rig.call("wake", fails=True) == "failed"
    rig.call("free the memory")
    assert [copy.checksums for copy in rig.copies] == [None, None]  # which must not be read now
    rig.call("load" if again == LANGUAGE else "load otherwise", again)
    rig.is_paused = False
    assert (rig.settle(), rig.weights.agreed) == ("settled", again)


def test_an_engine_that_no_call_has_reached_serves_on():
    rig = Rig()
    rig.call(RELOAD, TOWER, engine=0)
    assert [Desired(rig.weights).order(copy).is_held for copy in rig.copies] == [True, False]


def test_a_tower_that_the_encoders_cannot_follow_is_refused_by_the_reason():
    rig = Rig(fixed_tower="it is in shards")
    assert rig.call(RELOAD, TOWER) == "failed" and "in shards" in rig.weights.detail
    assert (rig.weights.tower, rig.weights.rejections) == ("", 1)
    assert rig.call(RELOAD, LANGUAGE) == "settled"


def test_dropped_weights_are_not_served_until_they_are_sent():
    rig = Rig()
    for copy in rig.copies:
        copy.drop()
        rig.held[copy.engine] = Checksums("zeros", "zeros")
    assert rig.settle() == rig.call("look") == "updating" and "level 2" in rig.weights.detail
    assert (rig.call("load", LANGUAGE), rig.weights.tower) == ("settled", "")


def test_a_new_engine_joins_when_it_has_the_agreed_weights_and_never_sets_them_back():
    rig = Rig()
    rig.call(RELOAD, TOWER)
    assert (rig.replace(0), rig.current) == ("settled", [1])
    assert (rig.replace(1), rig.call("look"), rig.current) == ("settled", "settled", [])
    assert rig.weights.agreed == TOWER
    assert (rig.call(RELOAD, BASE), rig.current) == ("settled", [0, 1])


CALLS = st.tuples(
    st.sampled_from([START, UPDATE, FINISH, RELOAD, "load"]),
    st.sampled_from([None, BASE, LANGUAGE, TOWER, HALF_LOADED]),
    st.sampled_from([None, 0, 1, 2]),
    st.booleans(),
)


@given(st.lists(st.one_of(CALLS, st.integers(0, 2), st.just("pause")), max_size=12))
def test_engines_serve_only_on_the_same_weights_and_a_whole_update_always_mends(events):
    rig = Rig(3)
    for event in events:
        if event == "pause":
            rig.is_paused = not rig.is_paused
        else:
            rig.replace(event) if isinstance(event, int) else rig.call(*event)
        rig.settle()
        running = [
            c for c in rig.copies if c.is_current and not Desired(rig.weights).order(c).is_held
        ]
        assert {rig.held[copy.engine] for copy in running} <= {rig.weights.agreed} - {HALF_LOADED}
    assert (rig.call(RELOAD, LANGUAGE), rig.current) == ("settled", [0, 1, 2])


def test_an_update_must_be_whole_only_where_the_right_weights_are_lost():
    weights, old, new = Weights(Checksums("first")), Copy(0, is_current=True), Copy(1)
    assert not weights.needs_all(new, [new])
    weights.agreed = Checksums("trained")
    assert not weights.needs_all(new, [old, new]) and not weights.needs_all(old, [old, new])
    assert weights.needs_all(new, [new])
    old.drop()
    assert weights.needs_all(old, [old])
