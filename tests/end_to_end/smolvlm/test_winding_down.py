"""What the server's processes listen on, and how they end."""

from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from tests.support.servers import alive, wait_until

pytestmark = pytest.mark.slow


def test_every_port_is_on_loopback(server):
    sockets = [c for p in server.descendants() for c in p.net_connections() if c.status == "LISTEN"]
    addresses = {c.laddr.ip.removeprefix("::ffff:") for c in sockets}
    assert addresses and all(ip_address(address).is_loopback for address in addresses)


def test_ctrl_c_kills_nothing_and_leaves_no_process_or_socket_behind(server):
    processes = server.descendants()
    assert server.stats()["engines"][0]["pid"] in [process.pid for process in processes]
    engine = psutil.Process(server.stats()["engines"][0]["pid"])
    sockets = [Path(c.laddr) for c in engine.net_connections("unix") if c.laddr.startswith("/")]
    logged = len(server.log)

    assert server.interrupt() == 0

    assert "force killing" not in server.log[logged:]
    assert sockets and not [path for path in sockets if path.exists()]
    wait_until(lambda: not alive(processes), 30, "the processes to end")
