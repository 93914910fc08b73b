"""Deadlines, on a link whose supervisor never has a router to offer."""

import pytest
import ray

from raypool.actors.crew import Roster
from raypool.actors.engine_client import EngineClient
from raypool.actors.link import Link
from raypool.actors.request_images import RequestImages
from raypool.config import RecoveryConfig
from raypool.errors import DeadlineError, UnavailableError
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
