"""Ray's private names. On an upgrade of Ray, these fail before anything obscure does."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import ray
from ray._private import log_monitor, ray_constants
from ray.serve._private import replica

from raypool.runtime import private
from tests.support.private_names import MODULES, private_imports
from tests.support.servers import wait_until


def test_no_other_module_uses_one():
    assert private_imports("ray") == {"raypool/runtime/private.py"}
    for word in ("__internal_head__", "_system_config"):
        assert [path.name for path in MODULES if word in path.read_text()] == ["private.py"]


def test_the_switches_of_an_embedded_ray():
    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR == "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    assert "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD" in inspect.getsource(log_monitor)


def test_an_embedded_ray_has_the_node_that_was_foretold(local_ray):
    """`local_ray` starts with `start_embedded`, and Ray refuses a setting that it does not know."""
    (node,), (resources, _) = ray.nodes(), private.local_node()
    for name in ("CPU", private.HEAD_RESOURCE):
        assert node["Resources"][name] == resources[name]
    assert node["NodeManagerAddress"] == "127.0.0.1"
    assert private.free_resources_by_node()[node["NodeID"]]["CPU"] == resources["CPU"]


def test_the_size_of_the_object_store(local_ray):
    held = ray.put(bytes(3 << 20))
    wait_until(lambda: private.object_store_bytes() >= len(ray.get(held)), 30)


def test_a_serve_replica_opens_its_port_through_the_function_that_is_patched(monkeypatch):
    assert "add_port_to_grpc_server(" in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)
    private.bind_serve_replica_to("127.0.0.1")
    server = grpc.server(ThreadPoolExecutor(1))
    port = replica.add_port_to_grpc_server(server, "[::]:0")
    server.start()
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == port}
    server.stop(0)
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
