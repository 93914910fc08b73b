"""These run last, and in order: they break the server and stop it."""

import os
import signal
from ipaddress import ip_address

import pytest

from tests.support.prompts import (
    picture,
    user,
)
from tests.support.servers import alive, wait_until
from tests.tiled.conftest import TILES, WIDE

pytestmark = pytest.mark.slow


def test_every_port_is_on_loopback(server):
    sockets = [c for p in server.descendants() for c in p.net_connections() if c.status == "LISTEN"]
    addresses = {c.laddr.ip.removeprefix("::ffff:") for c in sockets}
    assert addresses and all(ip_address(address).is_loopback for address in addresses)


def test_health_and_requests_tell_of_a_dead_encoder(server):
    stats = server.stats()
    assert stats["router"]["pid"] and stats["cache"]["bytes"] <= stats["cache"]["max_bytes"]
    os.kill(stats["encoders"][0]["pid"], signal.SIGKILL)

    wait_until(lambda: server.http.get("/health").status_code == 503, 60)
    assert server.stats()["encoders"][0]["state"] in ("dead", "unresponsive")
    assert server.post([user(picture(4, WIDE), "What is this?")]).status_code == 503
    assert server.post(TILES, max_tokens=1).status_code == 200  # the router owns the cached rows


def test_ctrl_c_leaves_no_process_behind(server):
    processes = server.descendants()
    assert server.stats()["engines"][0]["pid"] in [process.pid for process in processes]
    assert server.interrupt() == 0
    wait_until(lambda: not alive(processes), 30, "the processes to end")
