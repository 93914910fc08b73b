"""What a starting pool says about who encodes, and why."""

import pytest

from raypool import Config
from raypool.protocol.encoder import EncoderInfo
from raypool.protocol.engine import EngineInfo
from raypool.protocol.pool import ResolvedModel
from raypool.supervisor.explanations import explain
from raypool.supervisor.policy.placement import Node, place

ENCODER = EncoderInfo((), None, None, width=8, max_item_cost=3584)
ENGINE = EngineInfo(4096, 4096, 4, 4, 0, 0, 4096, tower_ranks=2)


@pytest.mark.parametrize(
    ("gpus", "encoder", "expected"),
    [
        (4, {}, "Encoders share the engines' GPUs"),
        (4, {}, "all items of over 3,584 tokens"),
        (5, {}, "20% of the GPUs to themselves, as no further engine fits on those"),
        (4, {"replicas": 2, "gpus": 1}, "50% of the GPUs to themselves, as the config says"),
    ],
)
def test_start_up_gives_the_reason_for_its_division_of_the_gpus(gpus, encoder, expected):
    config = Config(model="m", encoder=encoder, engine={"args": {"tensor_parallel_size": 2}})
    whole = place(config, [Node("a", "a", cpus=32, gpus=gpus, free_gpus=gpus)])
    resolved = ResolvedModel(config, "", has_tower=True, width=8, vocab_size=9, needs_grid=False)
    assert expected in "\n".join(explain(resolved, whole, ENCODER, ENGINE))
