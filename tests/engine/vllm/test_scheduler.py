"""The size of steps and the order of the queue, under vLLM's real schedulers."""

import pytest
from vllm.v1.core.sched.scheduler import Scheduler

from raypool.engine import steps
from raypool.engine.steps import StepPlanner
from tests.support.scheduling import image

pytestmark = pytest.mark.slow

SHORT_STEP = 128


@pytest.fixture
def rig_of(start, config, monkeypatch):
    monkeypatch.setattr(StepPlanner, "short_step", lambda *_: SHORT_STEP)
    monkeypatch.setattr(StepPlanner, "is_chunk_costly", False)
    monkeypatch.setattr(config.model_config, "max_model_len", 8192)
    options = {"blocks": 1000, "max_num_batched_tokens": 2048, "has_short_steps": True}
    return lambda **own: start(**options | own)


def chunks(rig, name):
    return [step[name] for step in rig.step_tokens if name in step]


async def test_with_nobody_to_hold_up_a_prompt_is_prefilled_whole(rig_of):
    (rig := rig_of()).add("long", 2000)
    await rig.run()
    assert chunks(rig, "long") == [2000]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("streams", [False, True])
async def test_a_stream_gets_a_token_in_every_short_step(rig_of, monkeypatch, is_async, streams):
    monkeypatch.setattr(steps, "LATELY_S", 0)
    rig = rig_of(async_scheduling=is_async)
    rig.add("answer", 10, max_tokens=60, streams=streams)
    await rig.run(4)
    for number in range(3):
        rig.add(f"long {number}", 1000 + number)
    await rig.run()

    beside = [step for step in rig.step_tokens if step.keys() - {"answer"}]
    assert all(step["answer"] == 1 for step in beside)
    most = max(sum(step.values()) for step in beside)
    assert SHORT_STEP < most <= SHORT_STEP + 2 if streams else most == 2048


async def test_long_prompts_are_prefilled_one_after_the_other(rig_of):
    rig = rig_of(async_scheduling=True)
    rig.add("earlier", 10)
    for number in range(12):
        rig.add(str(number), 600 + number)
    await rig.run()
    assert max(len(step) for step in rig.step_tokens) == 2


async def test_a_stream_goes_on_while_prompts_that_waited_for_embeddings_all_wake(rig_of):
    rig = rig_of(region=400, encoder_cache=400)
    for number in range(4):
        rig.add(str(number), 200 + number, image(number, 40), 900)
    await rig.run(3, answers=lambda key: False)
    rig.add("stream", 10, max_tokens=99, streams=True)
    await rig.run(3, answers=lambda key: False)
    rig.step_tokens.clear()
    await rig.run()
    assert all("stream" in step for step in rig.step_tokens) and chunks(rig, "3")


async def test_a_preempted_prompt_is_prefilled_again_in_short_steps(rig_of):
    rig = rig_of(caches=False)
    rig.add("stream", 10, max_tokens=99, streams=True)
    rig.add("preempted", 3000, max_tokens=50)
    await rig.run(20)
    rig.reset()
    rig.step_tokens.clear()
    await rig.run()
    assert max(chunks(rig, "preempted")[1:]) == SHORT_STEP


async def test_a_short_request_runs_in_the_next_step_beside_long_ones(rig_of):
    rig = rig_of()
    rig.add("earlier", 10)
    await rig.run()
    rig.add("running", 1000)
    rig.add("waiting", 1001)
    await rig.run(2)
    rig.add("short", 50)
    await rig.step()
    assert rig.step_tokens[-1] == {"running": SHORT_STEP, "short": 50}


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_costly_chunk_sits_out_a_short_requests_step_but_not_two_in_a_row(
    rig_of, monkeypatch, is_async
):
    monkeypatch.setattr(StepPlanner, "is_chunk_costly", True)
    rig = rig_of(async_scheduling=is_async)
    rig.add("earlier", 10)
    await rig.run()
    rig.add("running", 1000)
    rig.add("waiting", 1001)
    await rig.run(2)
    for number in range(4):
        rig.add(f"short {number}", 20 + number)
        await rig.step()
    prefills = [{name: n for name, n in step.items() if n > 1} for step in rig.step_tokens[-4:]]
    assert prefills == [
        {"short 0": 20},
        {"running": SHORT_STEP, "short 1": 21},
        {"short 2": 22},
        {"running": SHORT_STEP, "short 3": 23},
    ]
    await rig.run()
    assert (sum(chunks(rig, "running")), sum(chunks(rig, "waiting"))) == (1000, 1001)


async def test_a_follow_up_is_short_as_the_prefix_cache_covers_its_history(rig_of):
    rig = rig_of()
    rig.add("history", 1600)
    await rig.run()
    rig.add("long", 1000)
    rig.add("follow-up", 1600, 20)
    await rig.step()
    assert [*rig.step_tokens[-1].items()] == [("follow-up", 20), ("long", SHORT_STEP)]


async def test_a_stream_counts_by_what_it_had_to_prefill(rig_of, monkeypatch):
    seen = []
    rig = rig_of()
    rig.add("history", 1000)
    await rig.run()
    rig.add("follow-up", 1000, 20, max_tokens=60, streams=True)
    await rig.run(4)
    monkeypatch.setattr(StepPlanner, "short_step", lambda *args: seen.extend(args[2]) or 128)
    rig.add("long", 2000)
    await rig.run()
    assert 20 <= max(seen) < 40


async def test_short_requests_alone_share_whole_steps(rig_of):
    rig = rig_of()
    for number in range(8):
        rig.add(str(number), 200 + number)
    await rig.run()
    assert len(rig.step_tokens) == 1


async def test_a_long_request_lets_no_more_tokens_pass_than_it_has(rig_of):
    rig = rig_of(max_num_seqs=1, caches=False)
    rig.add("long", 1000)
    for number in range(5):
        rig.add(str(number), 300)
    await rig.run()
    order = [*dict.fromkeys(name for step in rig.step_tokens for name in step)]
    assert order == ["0", "1", "2", "long", "3", "4"]


@pytest.mark.parametrize("options", [{"has_short_steps": False}, {"enable_chunked_prefill": False}])
async def test_steps_stay_whole_if_the_config_says_so(rig_of, options):
    rig = rig_of(**options)
    rig.add("stream", 10, max_tokens=5, streams=True)
    await rig.run(2)
    rig.add("long", 2000)
    await rig.run()
    assert chunks(rig, "long") == [2000]


class UsersScheduler(Scheduler):
    pass


async def test_a_users_own_scheduler_is_built_upon(rig_of):
    assert isinstance(rig_of(scheduler_cls=UsersScheduler).scheduler, UsersScheduler)


async def test_the_router_hears_of_the_backlog_and_of_a_stream(rig_of, monkeypatch):
    monkeypatch.setattr(steps, "LATELY_S", 0)
    rig = rig_of()
    assert (await rig.news.next(is_first=True)).load.interactive_for_s < 0
    rig.add("stream", 10, max_tokens=50, streams=True)
    rig.add("long", 5000)
    await rig.run(2)
    load = (await rig.news.next(is_first=False)).load
    assert load.prefill_tokens == 5000 - 2038 and load.token_s > 0 and load.interactive_for_s > 0

    await rig.run()
    load = (await rig.news.next(is_first=False)).load
    assert load.prefill_tokens == 0 and load.interactive_for_s < 0
