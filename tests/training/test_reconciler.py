import asyncio
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypool.errors import RaypoolError
from raypool.protocol.training import (
    HALF_LOADED,
    Adapter,
    Pause,
    ReleaseKvCache,
    Resume,
    Sleep,
    WakeUp,
)
from raypool.vllm_compat.names import Method
from tests.support.modelled_pool import BASE, LANGUAGE, TOWER, ModelledPool

START, UPDATE, FINISH, RELOAD = Method.START, Method.UPDATE, Method.FINISH, Method.RELOAD
PAUSE, SLEEP, DROP = Pause("keep", True), Sleep(1, "abort", True), Sleep(2, "abort", True)
ALL = (0, 1, 2)


@pytest.fixture
async def pool():
    async with ModelledPool() as pool:
        yield pool


async def test_only_a_changed_tower_has_a_new_version_but_every_whole_update_counts(pool):
    steps = [(LANGUAGE, ""), (TOWER, "u"), (TOWER, "u"), (BASE, "")]
    for updates, (leaves, tower) in enumerate(steps, 1):
        assert await pool.call(RELOAD, leaves) == "settled"
        assert (pool.desired.weights.updates, pool.router_tower) == (updates, tower)
        assert {(e.version, e.checksum) for e in pool.encoders} == {(tower, leaves.tower)}
    assert await pool.call("look") == await pool.call("look", fails_on=ALL) == "settled"
    assert pool.desired.weights.updates == len(steps) and pool.failures == []


async def test_engines_that_are_updated_one_by_one_wait_for_the_last(pool):
    assert [await pool.call(m, TOWER, engine=0) for m in (START, UPDATE, FINISH)] == 3 * [
        "updating"
    ]
    assert pool.serving == [1]  # which no call has reached
    states = [await pool.call(method, TOWER, engine=1) for method in (START, UPDATE, FINISH)]
    assert states == ["updating", "updating", "settled"] and pool.serving == [0, 1]
    assert [call.method for call in pool.desired.weights.last_update] == [START, UPDATE, FINISH]


async def test_an_extensions_calls_in_a_pause_are_measured_once_at_its_end(pool):
    await pool.training.change_pause(PAUSE, None)
    before = pool.engines[0].measurements
    assert await pool.call("load", HALF_LOADED) == await pool.call("load", TOWER) == "updating"
    await pool.training.change_pause(Resume(), None)
    assert pool.engines[0].measurements == before + 1
    assert (pool.desired.weights.updates, pool.serving) == (1, [0, 1])


@pytest.mark.parametrize("method", [RELOAD, "load"])
async def test_a_failure_lasts_until_the_update_comes_again_even_if_the_engines_agree(pool, method):
    assert await pool.call(method, LANGUAGE, fails_on=ALL) == await pool.call("look") == "failed"
    assert await pool.call(Method.START_DRAFT) == await pool.call(FINISH) == "failed"
    assert "it broke" in pool.engines[0].target.refusal
    assert await pool.call(method, TOWER, engine=1) == "failed"
    assert await pool.call(method, TOWER, engine=0) == "settled"


async def test_repeating_a_call_from_before_a_failed_update_does_not_mend_it(pool):
    assert await pool.call("look") == "settled"
    assert await pool.call("load", LANGUAGE, fails_on=ALL) == await pool.call("look") == "failed"


@pytest.mark.parametrize("again", [LANGUAGE, TOWER])
async def test_an_extension_can_send_again_after_another_call_has_failed(pool, again):
    await pool.training.change_pause(PAUSE, None)
    await pool.call("load", LANGUAGE)
    assert await pool.call("wake", fails_on=ALL) == "failed"
    before = pool.engines[0].measurements
    await pool.call("free the memory")
    assert pool.engines[0].measurements == before
    await pool.call("load" if again == LANGUAGE else "load otherwise", again)
    await pool.training.change_pause(Resume(), None)
    assert (pool.desired.weights.agreed, pool.serving) == (again, [0, 1])


async def test_a_tower_that_the_encoders_cannot_follow_is_refused_by_the_reason():
    async with ModelledPool(has_fixed_tower=True) as pool:
        assert await pool.call(RELOAD, TOWER) == "failed"
        assert "does not run the engines' tower" in str(pool.error)
        assert (pool.router_tower, pool.desired.weights.rejections, pool.serving) == ("", 1, [])
        assert await pool.call(RELOAD, LANGUAGE) == "settled"


async def test_dropped_weights_are_not_served_until_all_are_sent(pool):
    await pool.training.change_pause(DROP, None)
    assert all(encoder.is_asleep for encoder in pool.encoders)
    await pool.training.change_pause(WakeUp(None), None)
    assert await pool.call("look") == "updating" and "level 2" in pool.desired.weights.detail
    assert pool.serving == []
    assert (await pool.call("load", LANGUAGE), pool.serving) == ("settled", [0, 1])
    assert pool.engines[0].needed_all and not pool.encoders[0].is_asleep


async def test_a_new_engine_reads_the_last_update_from_the_disk(pool):
    await pool.call(RELOAD, TOWER)
    await pool.replace(pool.engines, 0)
    await pool.replace(pool.encoders, 1)
    assert (pool.serving, pool.engines[0].weights, pool.encoders[1].version) == ([0, 1], TOWER, "u")


async def test_a_new_engine_that_only_the_trainer_can_update_never_sets_the_weights_back(pool):
    await pool.call("load", TOWER)
    await pool.replace(pool.engines, 0)
    assert pool.serving == [1] and pool.engines[0].behind.is_stranded
    await pool.call("load", TOWER)
    assert pool.serving == [0, 1] and not pool.engines[0].needed_all
    for index in (0, 1):
        await pool.replace(pool.engines, index)
    assert (await pool.call("look"), pool.serving) == ("settled", [])
    assert pool.desired.weights.agreed == TOWER
    assert (await pool.call(RELOAD, BASE), pool.serving) == ("settled", [0, 1])
    assert pool.engines[0].needed_all  # as no engine had the right weights


async def test_an_engine_that_cannot_wake_sleeps_on_until_it_can(pool):
    await pool.training.change_pause(SLEEP, None)
    pool.can_wake = False
    with pytest.raises(RaypoolError, match="engine 0: it could not wake"):
        await pool.training.change_pause(WakeUp(None), None)
    assert all(pause.asleep for pause in await pool.training.pauses(None))
    pool.can_wake = True
    await pool.training.change_pause(WakeUp(None), None)
    assert pool.serving == [0, 1]


async def test_a_new_engine_that_cannot_load_an_adapter_serves_without_it(pool):
    await pool.training.load_adapter(Adapter("style", "files"), False, False)
    pool.can_load = False
    await pool.replace(pool.engines, 0)
    assert pool.serving == [0, 1] and "the disk is full" in pool.engines[0].lacking["style"]


ENGINE = st.sampled_from([None, None, *ALL])
CALL = st.tuples(
    st.just("call"),
    st.sampled_from([Method.INIT, START, UPDATE, FINISH, RELOAD, RELOAD, "load"]),
    st.sampled_from([None, BASE, LANGUAGE, TOWER, HALF_LOADED]),
    ENGINE,
    st.sampled_from([{}, {}, {}, {"fails_on": (1,)}, {"fails_on": ALL}, {"is_refused": True}]),
)
CHANGES = [PAUSE, Resume(), SLEEP, DROP, ReleaseKvCache(True), WakeUp(None), WakeUp(("weights",))]
EVENT = st.one_of(
    CALL,
    st.tuples(st.just("pause"), st.sampled_from(CHANGES), ENGINE),
    st.tuples(st.sampled_from(["load", "unload"]), st.sampled_from("ab"), st.sampled_from("xy")),
    st.tuples(st.just("can wake"), st.booleans()),
)
DEATH = st.none() | st.tuples(
    st.sampled_from(["engines", "encoders"]), st.sampled_from(ALL), st.integers(0, 40)
)


async def happen(pool, event):
    with suppress(RaypoolError):
        match event:
            case "call", method, leaves, engine, outcome:
                await pool.call(
                    method, None if method == Method.INIT else leaves, engine, **outcome
                )
            case "pause", change, engine:
                await pool.training.change_pause(change, engine)
            case "load", name, files:
                await pool.training.load_adapter(Adapter(name, files), True, False)
            case "unload", name, _:
                await pool.training.unload_adapter(name, False)
            case "can wake", can_wake:
                pool.can_wake = can_wake


async def die(pool, role, index, turns):
    """In the middle of a trainer's call, after this many turns of the event loop."""
    for _ in range(turns):
        await asyncio.sleep(0)
    await pool.replace(getattr(pool, role), index)


def assert_serves_only_what_is_desired(pool):
    weights, adapters = pool.desired.weights, {*pool.desired.adapters.values()}
    for engine in (engine for engine in pool.engines if engine.serves):
        assert engine.weights == weights.agreed != HALF_LOADED
        assert engine.target.tower == pool.router_tower == weights.tower
        assert engine.served == adapters
        assert not pool.desired.pauses[engine.index].is_stopped
    for encoder in pool.encoders:
        assert encoder.is_asleep == ("weights" in pool.desired.pauses[encoder.index].asleep)
        assert encoder.behind or encoder.checksum == weights.agreed.tower


@settings(max_examples=300)
@given(st.lists(st.tuples(EVENT, DEATH), max_size=10))
def test_engines_serve_only_the_agreed_weights_and_a_whole_update_always_mends(events):
    async def run():
        async with ModelledPool(3) as pool:
            for event, death in events:
                await asyncio.gather(happen(pool, event), *[die(pool, *death)] if death else [])
                assert_serves_only_what_is_desired(pool)
            pool.can_wake = True
            await happen(pool, ("pause", WakeUp(None), None))
            assert (await pool.call(RELOAD, TOWER), pool.serving) == ("settled", [*ALL])
            assert [encoder.behind for encoder in pool.encoders] == [None] * 3
            assert_serves_only_what_is_desired(pool)

    asyncio.run(run())
