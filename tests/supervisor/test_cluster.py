"""One process's connection to Ray."""

import os
import subprocess
import sys

import psutil
import pytest
import ray

from raypool.supervisor.cluster import connected

pytestmark = pytest.mark.slow

JOIN = """
import sys, ray
from raypool.supervisor.cluster import connected
with connected(sys.argv[1], print):
    print(ray.get(ray.remote(lambda: "joined").remote()))
"""


def test_the_last_of_two_pools_ends_ray_and_its_loopback_address_can_be_joined():
    first = connected(None, print)
    first.__enter__()
    with connected(None, print):
        first.__exit__(None, None, None)
        assert ray.is_initialized()
        (server,) = (p for p in psutil.Process().children() if "fork_server" in str(p.cmdline()))
        users = {k: v for k, v in os.environ.items() if k != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
        command = [sys.executable, "-c", JOIN, ray.get_runtime_context().gcs_address]
        assert "joined" in subprocess.check_output(command, env=users, text=True, timeout=120)
    assert not ray.is_initialized() and not server.is_running()
