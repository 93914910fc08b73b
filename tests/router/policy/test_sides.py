from dataclasses import replace
from math import inf

import pytest

from raypool.router.policy.sides import Costs, Trips, prefers_engine

SCREENSHOT_ON_A_GPU = Costs(0, 0.04, 0.04, 0, 0.04, is_interactive=False)


@pytest.mark.parametrize(
    ("changes", "is_engine"),
    [
        ({}, True),
        ({"is_interactive": True}, False),
        ({"is_interactive": True, "encoder_wait_s": 0.12}, False),
        ({"is_interactive": True, "encoder_wait_s": 1}, True),
        ({"engine_wait_s": 0.1}, False),
        ({"engine_wait_s": 0.1, "encoder_wait_s": 0.2}, True),
        ({"encoder_tower_s": 1.7, "engine_tower_s": 1.7}, False),
        ({"encoder_tower_s": 1.7, "engine_tower_s": 0.5}, True),
        ({"is_interactive": True, "engine_wait_s": 60, "encoder_wait_s": inf}, True),
    ],
    ids=[
        "an idle engine",
        "streams",
        "streams, and a short queue",
        "streams, and a long queue",
        "the encoder works while the engine is busy",
        "both are busy, the encoder more so",
        "a slow tower",
        "a slow tower that the engine shards",
        "no encoder",
    ],
)
def test_who_encodes(changes, is_engine):
    assert prefers_engine(replace(SCREENSHOT_ON_A_GPU, **changes)) == is_engine


def test_a_small_first_items_slow_trip_does_not_send_screenshots_to_a_streams_engine():
    (trips := Trips()).add(0.1, 100)
    costs = replace(SCREENSHOT_ON_A_GPU, trip_s=2 * trips.seconds(2040), is_interactive=True)
    assert not prefers_engine(costs)


def test_a_trip_is_timed_again_for_a_far_larger_item_and_after_many_that_were_not_timed():
    trips = Trips()
    assert trips.seconds(100) is None
    trips.add(0.1, 100)
    assert trips.is_due(2040) and not trips.is_due(150)

    untimed = 0
    while not trips.is_due(150):
        trips.note_untimed()
        untimed += 1
    trips.add(0.002, 150)
    assert untimed == 32 and not trips.is_due(150) and trips.seconds(100) < 0.05
