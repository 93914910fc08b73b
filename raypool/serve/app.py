"""The Serve application: ingress replicas, and for `serve deploy` the owner of their pool."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from logging.handlers import MemoryHandler
from typing import TYPE_CHECKING, Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from raypool.config import Config
from raypool.control import cluster
from raypool.control.launcher import actor_env
from raypool.errors import ConfigError
from raypool.rpc import private
from raypool.rpc.actor import call, collect_garbage_less
from raypool.serve.owner import PoolOwner, Source, keep_replica_port_on_loopback, pool_of

if TYPE_CHECKING:
    from fastapi import FastAPI

QUIET = {"log_level": "WARNING", "enable_access_log": False}
# By default Serve passes each request between two event loops, in case a handler blocks. None does.
# It also wakes ten times a second to hand over metrics that Ray exports every ten seconds.
LEAN_SERVE = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
}
# The pool dies with its owner, and requests with their ingress. So both sit on the node that Ray
# cannot run without, and losing any other costs no request.
_ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {private.HEAD_RESOURCE: 0.001}}
_CHECK_EVERY_S = 2
_STORE = "VLLM_ENABLE_RESPONSES_API_STORE"
_VLLM_SWITCHES = (_STORE, "VLLM_SERVER_DEV_MODE")


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """For `serve deploy` and RayService. `args` is a config, or `{"config": PATH_OR_MODEL}`."""
    config = (source := Source.of(args)).config
    owner = serve.deployment(
        PoolOwner,
        graceful_shutdown_timeout_s=config.server.drain_timeout_s + 45,
        health_check_period_s=_CHECK_EVERY_S,
        ray_actor_options=_ON_HEAD,
    )
    return ingress(config, owner.bind(source))


def ingress_env(config: Config) -> dict[str, str]:
    """The variables of the front ends. vLLM's switches for its routes follow this process's."""
    env = actor_env() | LEAN_SERVE | {n: os.environ[n] for n in _VLLM_SWITCHES if n in os.environ}
    # Bodies are parsed on many threads, and glibc would keep each thread's own peak of them.
    env["MALLOC_ARENA_MAX"] = os.environ.get("MALLOC_ARENA_MAX", "2")
    if env.get(_STORE, "0") != "0" and config.server.replicas > 1:
        raise ConfigError(
            f"{_STORE} keeps responses in one front end's memory, so server.replicas must be 1"
        )
    if config.engine.args.get("enable_log_requests"):
        env["VLLM_LOGGING_LEVEL"] = os.environ.get("VLLM_LOGGING_LEVEL", "INFO")
    return env


def ingress(config: Config, owner: serve.Application | None = None) -> serve.Application:
    deployment = serve.deployment(
        Ingress,
        num_replicas=config.server.replicas,
        max_ongoing_requests=10_000,  # the default of 5 would starve vLLM's batching
        # `raypool serve` has drained by then. Under `serve deploy`, both stop at once.
        graceful_shutdown_timeout_s=config.server.drain_timeout_s + 10 if owner else 1,
        health_check_period_s=_CHECK_EVERY_S if owner else 10,
        logging_config=QUIET,
        ray_actor_options=_ON_HEAD | {"runtime_env": {"env_vars": ingress_env(config)}},
    )
    return deployment.bind(config.name, owner)


@serve.ingress()
class Ingress:
    def __init__(self, pool_name: str, owner: DeploymentHandle | None = None) -> None:
        self._pool_name, self._owner = pool_name, owner
        collect_garbage_less()
        keep_replica_port_on_loopback()

    async def __serve_build_asgi_app__(self) -> "FastAPI":
        # Only the replica needs vLLM, not the process that deploys it.
        from raypool.frontend.frontend import Frontend
        from raypool.serve.routes import build_routes
        from raypool.vllm_ext.openai.routers import configure_logging

        owner = self._owner
        self._supervisor = await pool_of(owner) if owner else cluster.find(self._pool_name)
        with _keeping_serves_log():
            frontend = await Frontend.connect(self._supervisor)
            configure_logging(frontend.openai)
            return build_routes(frontend)

    async def check_health(self) -> None:
        """If the pool has been replaced, Serve replaces this replica too."""
        await call(self._supervisor.handles.remote(), "supervisor")


@contextlib.contextmanager
def _keeping_serves_log() -> Iterator[None]:
    """vLLM's `dictConfig` closes every handler, which cuts Serve's buffer off from its file.

    Serve's lines would pile up in memory, and a restarted controller would stop this replica.
    """
    handlers = logging.getLogger("ray.serve").handlers
    files = {each: each.target for each in handlers if isinstance(each, MemoryHandler)}
    try:
        yield
    finally:
        for buffer, file in files.items():
            buffer.setTarget(file)
