"""The tower's compiler runs only while the pool has nothing else to do."""

from itertools import count

import psutil
import pytest

from raypool import Pool
from tests.support.checkpoints import build
from tests.support.prompts import GREEDY, picture, user
from tests.support.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_the_compiler_stops_under_load_and_finishes_once_the_pool_is_idle(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPOOL_CACHE_DIR", str(tmp_path))
    with Pool({"model": build("qwen3_vl", tmp_path)}) as pool:
        encoder, seeds = psutil.Process(pool.stats()["encoders"][0]["pid"]), count()

        def stopped_after_a_request():
            pool.chat([user(picture(next(seeds), (96, 64)), "?")], **GREEDY)
            return any(each.status() == psutil.STATUS_STOPPED for each in encoder.children())

        wait_until(stopped_after_a_request, 60)
        assert pool.stats()["encoders"][0]["graphs"] == "compiling"
        wait_until(lambda: pool.stats()["encoders"][0]["graphs"] == "ready")
