"""Under `serve deploy`, the replica that owns the pool, and hands over in an update."""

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

from raypool.config import Config, ConfigSource, api_key_in
from raypool.errors import ConfigError, RaypoolError
from raypool.runtime import private
from raypool.runtime.calls import call
from raypool.supervisor import cluster
from raypool.vllm_compat.names import Flag

_HANDOVER_S = 600
_RELEASE_S = 5
"""For Ray to count the GPUs of the pool before as free."""


@dataclass(frozen=True)
class Source:
    """An application's config, and how to read it again if it is a file."""

    config: Config
    file: Path | None
    key: str | None = field(repr=False)
    """From the environment of the process that built the application, which replicas lack."""
    host: str = field(default_factory=socket.gethostname)
    """Where it was built. On another host, the file need not exist."""

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> Self:
        given, key = args["config"] if set(args) == {"config"} else args, api_key_in(os.environ)
        file = Path(given).absolute() if isinstance(given, str | Path) else None
        return cls(_load(given, key), file if file and file.is_file() else None, key)

    def current(self) -> Config:
        if self.file and self.file.is_file():
            return _load(self.file, self.key)
        if self.file and self.host == socket.gethostname():  # the first config may have old keys
            raise ConfigError(f"the config file {self.file} no longer exists")
        return self.config


def _load(given: ConfigSource, key: str | None) -> Config:
    config = Config.load(given)
    if tls := [name for name in config.engine.args if name.startswith("ssl_")]:
        raise ConfigError(f"engine.args.{tls[0]}: under Serve, set it in `http_options`")
    return config if config.server.api_keys else config.with_options({Flag.API_KEY: key})


class PoolOwner:
    """The pool lives as long as this replica, so deleting the application frees its actors."""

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
        """Serve does not see a change in a file that `args` names, so this replica steps down."""
        await call(self._supervisor.snapshot.remote(), "supervisor")
        if not self._outdated_by and self._source.file:
            self._outdated_by = await asyncio.to_thread(self._deployed_change)
        if self._outdated_by:
            raise RaypoolError(self._outdated_by)

    def _deployed_change(self) -> str | None:
        """What has been deployed since this pool started. An edit alone does not count.

        A wrong file stops the pool too, as it may have been meant to revoke an API key. Serve
        shows the cause, and starts the pool again once the file is right.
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
    """Serve starts this replica while the one before it drains. Returns whether one did."""
    deadline_s, has_waited = time.monotonic() + config.server.drain_timeout_s + _HANDOVER_S, False
    with contextlib.suppress(ConfigError):
        while cluster.find(config.name) is not None and time.monotonic() < deadline_s:
            if not has_waited:
                say(f"Waiting for the pool called {config.name!r} to stop")
            has_waited = True
            time.sleep(1)
    return has_waited


async def pool_of(owner: DeploymentHandle) -> ActorHandle:
    """Waits for a pool that serves, as Serve gives an application up after three failed starts."""
    while True:
        with contextlib.suppress(RaypoolError, RayError):
            supervisor = await owner.supervisor.remote()
            if not (await call(supervisor.snapshot.remote(), "supervisor")).roster.draining:
                return supervisor
        await asyncio.sleep(1)


def keep_replica_port_on_loopback() -> None:
    """Serve is about to open an internal port on every interface, even where Ray is on loopback."""
    if ip_address(address := ray.util.get_node_ip_address()).is_loopback:
        private.bind_serve_replica_to(address)
