import pytest
import ray

from raypool.rpc.channel import Channel
from tests.rpc.callee import Callee


@pytest.fixture
def callee(local_ray):
    return ray.remote(Callee).remote()


@pytest.fixture
async def channel(callee):
    yield (channel := Channel(callee, "router"))
    channel.close()
