"""One engine on two GPUs, against stock on two."""

import pytest

from tests.gpu.conftest import pool_on, stock_on
from tests.support.prompts import assert_parity

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_two_ranks_equal_stocks_two(new_machine, model):
    # A tower that is split over ranks rounds each half of a sum. This flag gives each a whole one.
    flags = "--tensor-parallel-size=2", "--mm-encoder-tp-mode=data"
    with (
        stock_on(new_machine(gpus=2), model, *flags) as stock,
        pool_on(machine := new_machine(gpus=2), {"model": model}, flags[0]) as server,
    ):
        assert_parity(server.chat, stock)

        stats = server.stats()
        (engine,), encoders = stats["engines"], stats["encoders"]
        assert [gpu for each in encoders for gpu in each["gpus"]] == engine["gpus"]
        assert all(each["graph_runs"] + each["eager_runs"] for each in encoders)
        assert {each["graphs"] for each in encoders} == {"ready"}
        pinned = [
            size for p in server.descendants() for size in machine.events(p.pid, "registered")
        ]
        assert pinned.count(engine["region_bytes"]) == 2
