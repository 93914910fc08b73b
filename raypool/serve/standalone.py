"""Ray Serve for the length of one `raypool serve`."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from ray import serve
from ray.exceptions import RayError
from ray.util import list_named_actors

from raypool.config import Config
from raypool.control import cluster
from raypool.errors import ConfigError, StartupError
from raypool.rpc.private import SERVE_CONTROLLER
from raypool.serve.app import LEAN_SERVE, QUIET, ingress

_APP = "raypool"
# The proxy inherits these from Serve's controller. Over gRPC a request costs it a quarter less than
# as a Ray task. By default gRPC would refuse a response over 4 MB, such as rows or pixels.
_PROXY_ENV = LEAN_SERVE | {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",  # at 0.1, the controller is the busiest idler
    "grpc_proxy": "",  # or gRPC would look for the replica through the machine's http_proxy
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # which the controller says of its own calls
}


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
    if SERVE_CONTROLLER in list_named_actors(True):
        # It would keep its own address, which may be a public one.
        raise StartupError("Ray Serve already runs on this cluster; `serve shutdown` stops it")
    variables = {name: os.environ.get(name, value) for name, value in _PROXY_ENV.items()}
    try:
        try:
            serve.start(
                "HeadOnly",
                {"host": host, "port": port, **(tls or {})},
                logging_config=QUIET,
                controller_options={"runtime_env": {"env_vars": variables}},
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
def serving(config: Config) -> Iterator[None]:
    try:
        serve.run(ingress(config), name=_APP)
    except RuntimeError as error:
        raise StartupError(f"the HTTP server failed to start: {error}") from None
    try:
        yield
    finally:
        with contextlib.suppress(ConfigError):  # if the pool has gone, there is nothing to wait for
            cluster.drain(cluster.find(config.name))
        serve.delete(_APP)
