"""The Serve application: the ingress replicas, and the replica that owns their pool."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ray import serve

from raypool.runtime import private
from raypool.runtime.environment import frontend_env, passing_on, with_store_rule
from raypool.serve.owner import PoolOwner, Source
from raypool.serve.replica import PoolReplica, keeping_serves_log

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
    return _bound(Ingress, args)


def build_pool(args: Mapping[str, Any]) -> serve.Application:
    """Build a pool without HTTP routes, to bind into an application of your own.

    Your deployment gets a handle with the methods of `PoolReplica`. `args` is as for `build_app`.
    """
    return _bound(PoolReplica, args)


def _bound(replica: type, args: Mapping[str, Any]) -> serve.Application:
    config = with_store_rule((source := Source.of(args)).config)
    owner = serve.deployment(
        PoolOwner,
        graceful_shutdown_timeout_s=config.server.drain_timeout_s + 45,
        health_check_period_s=_CHECK_EVERY_S,
        ray_actor_options=_ON_HEAD | passing_on(),
    )
    ingress = serve.deployment(
        replica,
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
class Ingress(PoolReplica):
    """A replica that also serves its front end's HTTP routes."""

    async def __serve_build_asgi_app__(self) -> "FastAPI":
        from raypool.frontend.http.app import routes_of

        with keeping_serves_log():
            return await routes_of(self._frontend)
