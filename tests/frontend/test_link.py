"""Deadlines, on a link whose supervisor never has a router to offer."""

import pytest
import ray

from raypool.config import RecoveryConfig
from raypool.errors import DeadlineError, UnavailableError
from raypool.frontend.engines import Engines
from raypool.frontend.images import RequestImages
from raypool.frontend.link import Link
from raypool.frontend.names import Names
from raypool.types import Generation, Keyed, Options, Roster


class Empty:
    def sync(self, *report):
        return None


@pytest.fixture(scope="module")
def supervisor(local_ray):
    return ray.remote(Empty).remote()


async def test_a_request_waits_for_a_missing_actor_only_until_its_deadline(supervisor):
    link = Link(supervisor, Roster(), RecoveryConfig(wait_timeout_s=0.5), waits=False)
    images = RequestImages(link, Names([None], [Keyed("key", b"file")]), Options())
    with pytest.raises(DeadlineError, match=r"preprocessor after recovery\.wait_timeout_s \(0\.5"):
        await images.prepare()
    with pytest.raises(DeadlineError, match="gave up waiting for an engine"):
        await anext(Engines(link, 1, 1).generate(images, Generation("id", {}, None, {}), 0))

    ray.kill(supervisor)
    link.config = RecoveryConfig()
    with pytest.raises(UnavailableError, match="the supervisor is unavailable"):
        await images.prepare()
    link.close()
