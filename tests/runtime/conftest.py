import pytest
import ray

from raypool.runtime.channel import Channel
from tests.runtime.callee import Callee


@pytest.fixture
def callee(local_ray):
    return ray.remote(Callee).remote()


@pytest.fixture
async def channel(callee):
    yield (channel := Channel(callee, "router"))
    channel.close()
