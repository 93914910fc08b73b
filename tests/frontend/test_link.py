"""Deadlines, on a link whose supervisor never has a router to offer."""

import pytest
import ray

from raypool.config import RecoveryConfig
from raypool.control.replicas import Roster
from raypool.errors import DeadlineError, UnavailableError
from raypool.frontend.engines import EngineClient
from raypool.frontend.images import RequestImages
from raypool.frontend.link import Link
from raypool.types import Generation


class Empty:
    def sync(self, *report):
        return None


@pytest.fixture(scope="module")
def supervisor(local_ray):
    return ray.remote(Empty).remote()


async def test_a_request_waits_for_a_missing_actor_only_until_its_deadline(supervisor):
    link = Link(supervisor, Roster(), RecoveryConfig(wait_timeout_s=0.5), waits=False)
    images = RequestImages(link, [("key", b"file")])
    with pytest.raises(DeadlineError, match=r"preprocessor after recovery\.wait_timeout_s \(0\.5"):
        await images.prepare()
    with pytest.raises(DeadlineError, match="gave up waiting for an engine"):
        await anext(EngineClient(link, 1).generate(images, Generation("id", {}, None, {}, 1)))

    ray.kill(supervisor)
    link.config = RecoveryConfig()
    with pytest.raises(UnavailableError, match="the supervisor is unavailable"):
        await images.prepare()
    link.close()
