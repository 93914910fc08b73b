"""The policy, on a simulated pool whose encoders do 100 rows a second and take 20 s to start."""

import random
from itertools import groupby, pairwise

from hypothesis import given
from hypothesis import strategies as st

from raypool.config import ScalingConfig
from raypool.supervisor.policy.scaling import Scaling

RATE, START_S = 100, 20
CONFIG = ScalingConfig(target_wait_s=10, up_after_s=5, down_after_s=60)


def simulate(arrivals, low=1, high=8, max_queue=3000):
    """The target and the queue in each second."""
    policy, queue, targets, queues = Scaling(CONFIG, low, high), 0, [low] * START_S, []
    for second, arriving in enumerate(arrivals):
        queue = min(max_queue, queue + arriving)
        queue -= (served := min(queue, RATE * min(targets[-START_S:])))
        targets.append(policy.observe(second, queue, served, RATE))
        queues.append(queue)
    return targets[START_S:], queues


def changes(targets):
    return [target for target, _ in groupby(targets)]


def test_it_grows_for_a_burst_clears_the_queue_and_shrinks_back():
    targets, queues = simulate([50] * 100 + [450] * 300 + [50] * 300)
    assert set(targets[:100]) == {1} and targets[120] > 1
    assert 5 <= targets[399] <= 7 and queues[399] == 0
    assert targets[400 + 50] == targets[399] and targets[-1] == 1


def test_a_spike_shorter_than_up_after_changes_nothing():
    targets, _ = simulate(([20] * 50 + [300]) * 10)
    assert changes(targets) == [1]


def test_noisy_load_at_the_edge_of_a_size_does_not_flap():
    noise = random.Random(0)
    targets, _ = simulate(noise.uniform(240, 300) for _ in range(3000))
    assert len(changes(targets[300:])) == 1


def test_nothing_happens_before_a_rate_is_measured():
    policy = Scaling(CONFIG, 1, 4)
    assert {policy.observe(second, 10**6, 0, None) for second in range(100)} == {1}


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(1, 90)), min_size=1, max_size=8))
def test_on_any_trace_it_keeps_its_bounds_and_its_delays(phases):
    arrivals = [rows for rows, seconds in phases for _ in range(seconds)] + [0] * 300
    targets, _ = simulate(arrivals, low=2, high=6)
    assert min(targets) >= 2 == targets[-1] and max(targets) <= 6
    moves = [(at, b - a) for at, (a, b) in enumerate(pairwise(targets)) if a != b]
    for (before, _), (at, step) in pairwise(moves):
        assert at - before >= (CONFIG.up_after_s if step > 0 else CONFIG.down_after_s)


def test_it_shrinks_although_a_new_router_has_measured_no_rate():
    policy = Scaling(CONFIG, 1, 4)
    assert [policy.observe(second, 10**6, 0, RATE) for second in range(10)][-1] == 4
    assert [policy.observe(second, 0, 0, None) for second in range(10, 100)][-1] == 1
