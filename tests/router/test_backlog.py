"""When new items must wait as files."""

import pytest

from raypool import Config
from raypool.protocol.encoder import BatchLimits
from raypool.router.backlog import Backlog
from raypool.router.policy.affinity import Affinity
from raypool.router.policy.budgets import Budgets
from raypool.router.prefetch import Prefetcher
from raypool.router.workers import Workers


@pytest.mark.parametrize(("can_encode", "expected"), [(False, 2), (True, 50)])
async def test_busy_encoders_keep_no_file_from_an_engine_while_the_pixels_fit(can_encode, expected):
    config = Config(model="any", router={"max_queued_size": 1000})
    budgets = Budgets.choose(config, 10_000, row_bytes=1)
    workers = Workers(config, budgets, BatchLimits((), max_cost=100), [], [], Affinity())
    workers.engines.can_encode = can_encode
    backlog = Backlog(config, budgets.queued, workers, Prefetcher(0, None))
    queue = workers.encoding
    while not backlog.holds_files():
        queue.submit(str(len(queue.in_flight)), None, 100, 10, queue.packer.take_turn(1))
    assert len(queue.in_flight) == expected
