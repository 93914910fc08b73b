from collections import Counter

import pytest

from raypool.bench.paced import SHAPES
from raypool.engine.steps import LATELY_S, StepPlanner


def settled(step_s, first_tokens, backlog=2040, streams=(10,), now_s=0):
    planner = StepPlanner()
    planner.add("short", 10, now_s=0)
    planner.measured(step_s(1), 1, 0)
    planner.measured(step_s(first_tokens), first_tokens, first_tokens)
    for _ in range(40):
        tokens = planner.short_step(backlog, streams, now_s)
        planner.measured(step_s(tokens), tokens, tokens)
    return planner.short_step(backlog, streams, now_s)


@pytest.mark.parametrize("shape", SHAPES.values())
@pytest.mark.parametrize("first_tokens", [64, 8192])
def test_on_a_gpu_a_short_step_takes_the_tokens_that_cost_a_stream_nothing(shape, first_tokens):
    tokens = settled(shape.step_s, first_tokens)
    assert shape.step_s(1) == shape.step_s(tokens) < shape.step_s(2 * tokens)
    assert shape.step_s(tokens) / tokens == pytest.approx(shape.step_s(8192) / 8192, rel=0.07)


def test_a_chunk_that_did_not_fit_is_seldom_tried_again():
    planner, step_s, chunks = StepPlanner(), SHAPES["paced-8b"].step_s, []
    planner.measured(step_s(1), 1, 0)
    for _ in range(200):
        chunks.append(tokens := planner.short_step(2040, [10], now_s=0))
        planner.measured(step_s(tokens), tokens, tokens)
    assert Counter(chunks) == {256: 196, 512: 4}


def test_steps_that_an_encoder_has_slowed_do_not_enlarge_the_chunk():
    planner, step_s = StepPlanner(), SHAPES["paced-8b"].step_s
    planner.measured(step_s(512), 512, 512)
    for slowdown in [1, 1] + [2] * 30:
        planner.measured(slowdown * step_s(1), 1, 0)
    assert planner.short_step(2040, [10], now_s=0) == 256


def test_a_chunk_that_shrank_beside_a_busy_encoder_grows_back():
    def run(slowdown):
        for _ in range(300):
            tokens = planner.short_step(2040, [10], now_s=0)
            planner.measured(slowdown * (step_s(tokens) + 1e-6 * tokens), tokens + 1, tokens)
        return tokens

    planner, step_s = StepPlanner(), SHAPES["paced-8b"].step_s
    planner.measured(step_s(1), 1, 0)
    assert [run(1), run(3), run(1)] == [256, 64, 256]


@pytest.mark.parametrize("long_tokens", [0, 256])
def test_a_step_that_only_seems_quick_after_a_pause_leaves_the_chunk_as_it_is(long_tokens):
    def run(steps):
        chunks = Counter()
        for _ in range(steps):
            chunks[tokens := planner.short_step(2040, [10], now_s=0)] += 1
            planner.measured(step_s(tokens), tokens, tokens)
        return chunks

    planner, step_s = StepPlanner(), SHAPES["paced-8b"].step_s
    for _ in range(2):
        planner.measured(step_s(1), 1, 0)
    run(10)
    for seconds in (0.05, 0.0005):
        planner.measured(seconds, long_tokens or 1, long_tokens)
    assert run(40) == {256: 40}


def cpu_step_s(tokens):
    return 0.02 + 0.003 * tokens


def test_on_a_cpu_it_has_a_floor_and_a_long_backlog_raises_it():
    assert settled(cpu_step_s, 2048) == 64
    assert settled(cpu_step_s, 2048, backlog=70_000) == 2048


@pytest.mark.parametrize(
    ("step_s", "is_costly"), [(cpu_step_s, True), (SHAPES["paced-8b"].step_s, False)]
)
def test_the_smallest_chunk_is_costly_only_on_a_cpu(step_s, is_costly):
    planner = StepPlanner()
    planner.measured(step_s(1), 1, 0)
    planner.measured(step_s(64), 64, 64)
    assert planner.is_chunk_costly == is_costly


def test_the_floor_is_higher_while_only_the_streams_of_long_prompts_wait():
    assert settled(cpu_step_s, 2048, streams=[2000, 900], now_s=LATELY_S) == 512
    assert settled(cpu_step_s, 2048, streams=[2000, 10], now_s=LATELY_S) == 64
    assert settled(cpu_step_s, 2048, streams=[2000, 900], now_s=0) == 64
