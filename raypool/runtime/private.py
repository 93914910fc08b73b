"""Every private name of Ray's that raypool uses, and every patch of Ray.

Ray may change these in any release. tests/runtime/test_private.py fails when one of them has
changed, and when another module uses a private name.
"""

import os
import socket
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants, state
from ray.exceptions import ActorDiedError, OutOfMemoryError

HEAD_RESOURCE = "node:__internal_head__"
"""A resource that only the head node has."""

_DEATHS_ON_A_LIVING_NODE = "its worker process has died", "killed by `ray.kill`"

# On a CPU, whatever Ray does while idle holds up every thread of an engine. An embedded Ray has no
# dashboard to read its metrics and events.
QUIET_CONFIG = {
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # At Ray's default of 15, every other process on the machine would have priority over the pool.
    "worker_niceness": 0,
}


def start_embedded(**options: Any) -> None:
    """Start a Ray that no other machine joins, so that it listens on loopback alone."""
    stay_on_loopback()
    # Otherwise Ray looks for new log files ten times a second.
    os.environ.setdefault("RAY_LOG_MONITOR_MANY_FILES_THRESHOLD", "0")
    quiet = {name: v for name, v in QUIET_CONFIG.items() if f"RAY_{name}" not in os.environ}
    ray.init("local", _system_config=quiet, **options)


def join(address: str, **options: Any) -> None:
    """Connect to a running Ray, even one that listens on loopback alone.

    Ray would replace a loopback address with the machine's own, on which an embedded Ray does not
    listen.
    """
    host, _, port = address.rpartition(":")
    if host in ("127.0.0.1", "localhost"):
        socket.create_connection((host, int(port))).close()  # or Ray would try for many minutes
        sockets = (each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN)
        hosts = {each.laddr.ip for each in sockets if str(each.laddr.port) == port}
        if hosts and all(each.endswith("127.0.0.1") for each in hosts):
            stay_on_loopback()
    ray.init(address, **options)


def stay_on_loopback() -> None:
    """Keep Ray on loopback.

    Ray's only switch for this is a variable that it has already read in this process, so its
    constant is set too.
    """
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False


def local_node() -> tuple[dict[str, float], dict[str, str]]:
    """The resources and labels that an embedded Ray would find here. Nothing is started."""
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    spec = ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1")
    return spec.to_resource_dict(), spec.labels


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def object_store_bytes() -> int:
    """The bytes that the cluster's object stores hold now."""
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    cluster = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(cluster).store_stats.object_store_bytes_used


def object_store_addresses() -> range | None:
    """Where this process has mapped its node's object store, if that is in shared memory.

    Ray fills the store from its start.
    """
    ray.put(bytes(1 << 20))  # a process maps the store when it first needs it
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/dev/shm/plasma" in line:
            start, end = line.split()[0].split("-")
            return range(int(start, 16), int(end, 16))
    return None


def bind_serve_replica_to(address: str) -> None:
    """Make a Ray Serve replica open its gRPC port on this address, and not on every interface.

    Call this in the replica's constructor, after which Serve opens the port.
    """
    from ray.serve._private import replica

    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: bind(server, f"{address}:0")


def has_died_on_a_living_node(error: BaseException) -> bool:
    """Whether an actor died while its node lived on. Only the text of Ray's error tells."""
    if isinstance(error, OutOfMemoryError):  # Ray's memory monitor has killed it
        return True
    said = str(error) if isinstance(error, ActorDiedError) else ""
    return any(words in said for words in _DEATHS_ON_A_LIVING_NODE)
