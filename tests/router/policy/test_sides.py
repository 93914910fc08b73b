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


def test_neither_a_slow_first_trip_nor_small_items_decide_for_screenshots():
    trips = Trips()
    for _ in range(4):
        trips.add(0.005, 50)
    trips.add(2, 2040)
    assert trips.seconds(2040) == 0
    trips.add(0.02, 2040)
    assert (trips.seconds(2040), trips.seconds(50)) == pytest.approx((0.02, 0.005))


def test_slow_trips_are_corrected_by_the_next_one_that_is_timed():
    trips, untimed = Trips(), 0
    for _ in range(4):
        trips.add(2, 2040)
    while trips.seconds(2040):
        trips.note_untimed(2040)
        untimed += 1
    trips.add(0.02, 2040)
    assert untimed == 32 and trips.seconds(2040) == pytest.approx(0.02)
