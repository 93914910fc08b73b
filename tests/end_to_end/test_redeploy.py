"""Clients of a pool that has no listeners, while its gateway dies and the pool is replaced."""

import os
import signal

import pytest

from raypool import Client, Config, Pool
from raypool.errors import UnavailableError
from raypool.supervisor import cluster
from tests.support.prompts import picture
from tests.support.released import OMNI

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.usefixtures("local_ray")]

CONFIG = Config(model=str(OMNI), encoder={"graphs": "off"}, engine={"replicas": 0})


def test_clients_outlive_their_gateway_and_their_pool():
    def sources():
        return [each.encode(picture(1))[0].source for each in (client, attached)]

    with cluster.running(CONFIG, print) as supervisor:
        client, impatient, attached = Client(), Client(wait_s=1), Pool.attach()
        assert attached.stats()["listeners"] == []
        assert sources() == ["miss", "hit"]
        (gateway,) = impatient.stats()["listeners"]
        os.kill(gateway["pid"], signal.SIGKILL)
        assert sources() == ["hit", "hit"]
        cluster.drain(supervisor)
    with pytest.raises(UnavailableError, match="no pool called 'default' has served for 1 s"):
        impatient.stats()
    with cluster.running(CONFIG, print), client, attached:
        assert sources() == ["miss", "hit"]
