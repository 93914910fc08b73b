"""The Serve replica that owns the pool, and how it hands over to its successor in an update."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Self

import ray
from ray import serve
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from raypool.config import Config, ConfigSource
from raypool.config_options import api_key_in
from raypool.errors import ConfigError, RaypoolError
from raypool.runtime import private
from raypool.runtime.calls import call
from raypool.supervisor import cluster
from raypool.vllm_compat.names import Flag

_HANDOVER_S = 600
_RELEASE_S = 5
"""How long to wait for Ray to count the previous pool's GPUs as free."""


@dataclass(frozen=True)
class Source:
    """An application's config, and how to read it again if it is a file."""

    config: Config
    file: Path | None
    key: str | None = field(repr=False)
    """The API key from the environment that built the application, which replicas do not get."""
    host: str = field(default_factory=socket.gethostname)
    """The host that built the application. On another host, the file need not exist."""

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> Self:
        given, key = args["config"] if set(args) == {"config"} else args, api_key_in(os.environ)
        file = Path(given).absolute() if isinstance(given, str | Path) else None
        return cls(_load(given, key), file if file and file.is_file() else None, key)

    def current(self) -> Config:
        if self.file and self.file.is_file():
            return _load(self.file, self.key)
        if self.file and self.host == socket.gethostname():  # `config` may have revoked API keys
            raise ConfigError(f"the config file {self.file} no longer exists")
        return self.config


def _load(given: ConfigSource, key: str | None) -> Config:
    config = Config.load(given)
    if tls := [name for name in config.engine.args if name.startswith("ssl_")]:
        raise ConfigError(f"engine.args.{tls[0]}: under Serve, set it in `http_options`")
    return config if config.server.api_keys else config.with_options({Flag.API_KEY: key})


class PoolOwner:
    """The Serve replica that starts the pool, so that deleting the application stops the pool."""

    def __init__(self, source: Source) -> None:
        self._stack, self._source, say = contextlib.ExitStack(), source, cluster.print_progress()
        keep_replica_port_on_loopback()
        self._application = serve.get_replica_context().app_name
        self._deployed_s = self._last_deployed_s()
        self._config = config = source.current()
        self._outdated_by: str | None = None
        if _wait_for_name(config, say):
            time.sleep(_RELEASE_S)
        self._supervisor = self._stack.enter_context(cluster.running(config, say))
        self._stack.callback(cluster.drain, self._supervisor)

    async def supervisor(self) -> ActorHandle:
        await self.check_health()
        return self._supervisor

    async def check_health(self) -> None:
        """Fail once a changed config file is deployed, because Serve does not see that change."""
        await call(self._supervisor.snapshot.remote(), "supervisor")
        if not self._outdated_by and self._source.file:
            self._outdated_by = await asyncio.to_thread(self._deployed_change)
        if self._outdated_by:
            raise RaypoolError(self._outdated_by)

    def _deployed_change(self) -> str | None:
        """Why the pool must restart, if a changed config file has been deployed since it started.

        An edit without a deployment does not count. An invalid file stops the pool too, as the edit
        may have been meant to revoke an API key. Serve shows the cause, and starts the pool again
        once the file is valid.
        """
        if (deployed_s := self._last_deployed_s()) in (None, self._deployed_s):
            return None
        self._deployed_s = deployed_s
        try:
            is_same = self._source.current() == self._config
        except ConfigError as error:
            return f"the config file that has been deployed is wrong: {error}"
        return None if is_same else "a changed config file has been deployed, so the pool restarts"

    def _last_deployed_s(self) -> float | None:
        with contextlib.suppress(RayError, RayServeException, KeyError):  # the controller restarts
            return serve.status().applications[self._application].last_deployed_time_s
        return None

    def __del__(self) -> None:
        self._stack.close()


def _wait_for_name(config: Config, say: cluster.Progress) -> bool:
    """Wait until no pool has this name, and return whether there was one.

    In an update, Serve starts this replica while the previous replica still drains.
    """
    deadline_s, has_waited = time.monotonic() + config.server.drain_timeout_s + _HANDOVER_S, False
    with contextlib.suppress(ConfigError):
        while cluster.find(config.name) is not None and time.monotonic() < deadline_s:
            if not has_waited:
                say(f"Waiting for the pool called {config.name!r} to stop")
            has_waited = True
            time.sleep(1)
    return has_waited


async def pool_of(owner: DeploymentHandle) -> ActorHandle:
    """Wait for a serving pool, and return its supervisor.

    This never fails, because Serve gives up on an application after three failed starts.
    """
    while True:
        with contextlib.suppress(RaypoolError, RayError):
            supervisor = await owner.supervisor.remote()
            if not (await call(supervisor.snapshot.remote(), "supervisor")).roster.draining:
                return supervisor
        await asyncio.sleep(1)


def keep_replica_port_on_loopback() -> None:
    """If Ray is on loopback, bind Serve's internal port there, and not to every interface."""
    if ip_address(address := ray.util.get_node_ip_address()).is_loopback:
        private.bind_serve_replica_to(address)
