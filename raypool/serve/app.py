"""The Serve application: the ingress replicas, and the replica that owns their pool."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from logging.handlers import MemoryHandler
from typing import TYPE_CHECKING, Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from raypool.runtime import private
from raypool.runtime.calls import call
from raypool.runtime.environment import frontend_env, passing_on, with_store_rule
from raypool.runtime.garbage import collect_garbage_less
from raypool.serve.owner import PoolOwner, Source, keep_replica_port_on_loopback, pool_of

if TYPE_CHECKING:
    from fastapi import FastAPI

_QUIET = {"log_level": "WARNING", "enable_access_log": False}
# By default Serve passes each request between two event loops, in case a handler blocks, but
# raypool's handlers never block. Serve also wakes ten times a second to hand over metrics that Ray
# exports only every ten seconds.
_LEAN_SERVE = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
}
# The pool dies with its owner, and requests die with their ingress replica. So both run on the head
# node, which Ray cannot run without anyway, and losing any other node costs no request.
_ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {private.HEAD_RESOURCE: 0.001}}
_CHECK_EVERY_S = 2


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Build the application for `serve deploy` and RayService.

    `args` is a config, or `{"config": PATH_OR_MODEL}`.
    """
    config = with_store_rule((source := Source.of(args)).config)
    owner = serve.deployment(
        PoolOwner,
        graceful_shutdown_timeout_s=config.server.drain_timeout_s + 45,
        health_check_period_s=_CHECK_EVERY_S,
        ray_actor_options=_ON_HEAD | passing_on(),
    )
    ingress = serve.deployment(
        Ingress,
        num_replicas=config.server.replicas or 1,  # all stand behind one proxy
        max_ongoing_requests=10_000,  # the default of 5 would starve vLLM's batching
        graceful_shutdown_timeout_s=config.server.drain_timeout_s + 10,
        health_check_period_s=_CHECK_EVERY_S,
        logging_config=_QUIET,
        ray_actor_options=_ON_HEAD
        | {"runtime_env": {"env_vars": frontend_env(config) | _LEAN_SERVE}},
    )
    return ingress.bind(owner.bind(source))


@serve.ingress()
class Ingress:
    """A Serve replica that runs a front end and its HTTP routes."""

    def __init__(self, owner: DeploymentHandle) -> None:
        self._owner = owner
        collect_garbage_less()
        keep_replica_port_on_loopback()

    async def __serve_build_asgi_app__(self) -> "FastAPI":
        # Only the replica needs vLLM, not the process that deploys it.
        from raypool.frontend.http.app import connect_routes

        self._supervisor = await pool_of(self._owner)
        with _keeping_serves_log():
            return await connect_routes(self._supervisor)

    async def check_health(self) -> None:
        """Fail if the pool has been replaced, so that Serve replaces this replica too."""
        await call(self._supervisor.snapshot.remote(), "supervisor")


@contextlib.contextmanager
def _keeping_serves_log() -> Iterator[None]:
    """Reconnect Serve's log buffer to its file, after vLLM's `dictConfig` closes every handler.

    Otherwise Serve's log lines would pile up in memory, and a restarted controller would stop this
    replica.
    """
    handlers = logging.getLogger("ray.serve").handlers
    files = {each: each.target for each in handlers if isinstance(each, MemoryHandler)}
    try:
        yield
    finally:
        for buffer, file in files.items():
            buffer.setTarget(file)
