from dataclasses import replace
from math import inf

import pytest

from raypool.router.policy.sides import Costs, prefers_engine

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
