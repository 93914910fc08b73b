"""Deadlines, on a client whose supervisor never has a router to offer."""

import pytest
import ray

from raypool.config import RecoveryConfig
from raypool.errors import DeadlineError, OverloadedError, UnavailableError
from raypool.frontend.context import RequestContext
from raypool.frontend.engines import Engines
from raypool.frontend.item_files import ItemFiles
from raypool.frontend.media import RequestMedia
from raypool.frontend.pool_client import PoolClient
from raypool.frontend.uuids import Uuids
from raypool.protocol.engine import Generation
from raypool.protocol.media import KeyedFile
from raypool.protocol.pool import Roster


class Empty:
    def sync(self, *report):
        return None


@pytest.fixture
def supervisor(local_ray):
    return ray.remote(Empty).remote()


async def test_a_request_waits_for_a_missing_actor_only_until_its_deadline(supervisor):
    pool = PoolClient(supervisor, Roster(), RecoveryConfig(wait_timeout_s=0.5), waits=False)
    images = RequestMedia(pool, ItemFiles(Uuids([None], [KeyedFile("key", b"file")]), {}))
    with pytest.raises(DeadlineError, match=r"preprocessor after recovery\.wait_timeout_s \(0\.5"):
        await images.prepare()
    with pytest.raises(DeadlineError, match="gave up waiting for an engine"):
        await anext(
            Engines(pool, 1, 1, 0).generate(
                images, Generation("id", {}, None, {}), RequestContext()
            )
        )

    ray.kill(supervisor)
    pool.config = RecoveryConfig()
    with pytest.raises(UnavailableError, match="the supervisor is unavailable"):
        await images.prepare()
    pool.close()


async def test_a_wait_for_room_may_last_as_long_as_a_request(supervisor):
    config = RecoveryConfig(wait_timeout_s=0.2, request_timeout_s=1.5)
    pool, full = PoolClient(supervisor, Roster(), config, waits=True), OverloadedError("full")
    full.retry_after_s, refusals = 0.3, 2

    async def step():
        nonlocal refusals
        if (refusals := refusals - 1) >= 0:
            raise full
        return "admitted"

    assert await pool.retry(step, "the router") == "admitted"
    refusals = 1000
    with pytest.raises(DeadlineError, match=r"no room within recovery\.request_timeout_s \(1\.5"):
        await pool.retry(step, "the router")
    pool.close()
