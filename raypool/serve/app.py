"""Puts a running pool behind Ray Serve."""

import contextlib
import logging
import socket
from collections.abc import Iterator, Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve._private import replica
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.util import list_named_actors

from raypool import cluster
from raypool.actors.base import collect_garbage_less
from raypool.actors.fleet import actor_env
from raypool.config import Config
from raypool.errors import ConfigError, StartupError

if TYPE_CHECKING:
    from fastapi import FastAPI

_APP = "raypool"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


@serve.ingress()
class Ingress:
    def __init__(self, pool_name: str) -> None:
        self._pool_name = pool_name
        collect_garbage_less()
        if ip_address(node_ip := ray.util.get_node_ip_address()).is_loopback:
            _keep_replica_port_on(node_ip)

    async def __serve_build_asgi_app__(self) -> "FastAPI":
        # Only the replica needs vLLM, not the process that deploys it.
        from raypool.frontend import Frontend
        from raypool.serve.routes import build_routes

        return build_routes(await Frontend.connect(cluster.find(self._pool_name)))


def _keep_replica_port_on(address: str) -> None:
    """Serve is about to open an internal port on every interface, and has no option for it."""
    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: bind(server, f"{address}:0")


def check_port(host: str, port: int) -> None:
    """Fail now, not after minutes of loading."""
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def tls_files(config: Config) -> dict[str, str]:
    """vLLM's options for HTTPS, which are Serve's too."""
    names = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
    files = {
        name: Path(path).absolute() for name in names if (path := config.engine.args.get(name))
    }
    if files and not files.keys() >= {*names[:2]}:
        raise ConfigError("HTTPS needs both ssl_keyfile and ssl_certfile")
    return {name: str(path) for name, path in files.items()}


@contextlib.contextmanager
def listening(
    host: str, port: int, *, embedded: bool, tls: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Ray Serve, on this address and with no application yet."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    if {"name": SERVE_CONTROLLER_NAME, "namespace": SERVE_NAMESPACE} in list_named_actors(True):
        # It would keep its own address, which may be a public one.
        raise StartupError("Ray Serve already runs on this cluster; `serve shutdown` stops it")
    try:
        try:
            serve.start(
                "HeadOnly", {"host": host, "port": port, **(tls or {})}, logging_config=_QUIET
            )
        except (RayError, RuntimeError, TimeoutError) as error:
            raise StartupError(
                f"cannot listen on {host}:{port} of the head node: {error}"
            ) from None
        yield
    finally:
        if not embedded:  # where Serve's actors end with Ray
            serve.shutdown()


@contextlib.contextmanager
def serving(pool_name: str) -> Iterator[None]:
    deployment = serve.deployment(
        Ingress,
        max_ongoing_requests=10_000,  # the default of 5 would starve vLLM's batching
        graceful_shutdown_timeout_s=5,
        logging_config=_QUIET,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": actor_env()}},
    )
    try:
        serve.run(deployment.bind(pool_name), name=_APP)
    except RuntimeError as error:
        raise StartupError(f"the HTTP server failed to start: {error}") from None
    try:
        yield
    finally:
        serve.delete(_APP)
