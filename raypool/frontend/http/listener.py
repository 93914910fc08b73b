"""The listeners of `raypool serve`. They share a port, and the kernel spreads its connections.

Behind Ray Serve, each request and each token would cross one more process, the shared proxy.
"""

import asyncio
import logging
import socket
import ssl
from importlib import import_module
from pathlib import Path

import uvicorn
from ray.actor import ActorHandle

from raypool.config import Config
from raypool.errors import ConfigError, StartupError
from raypool.frontend.gateway import Gateway
from raypool.protocol.status import ListenerStatus
from raypool.runtime.environment import frontend_env
from raypool.supervisor.launcher import Listening
from raypool.vllm_compat.names import Flag

_BACKLOG = 4096
_KEEP_ALIVE_S = 90
"""Longer than load balancers keep idle connections, so that they never reuse a closed one."""


def check_port(host: str, port: int) -> None:
    """Fail at once if another server has the port, and not after minutes of loading."""
    try:
        _listen(host, port, is_shared=False).close()
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def check_tls(tls: dict[str, str]) -> None:
    if not tls:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls[Flag.SSL_CERTFILE], tls[Flag.SSL_KEYFILE])
    except OSError as error:
        files = f"{tls[Flag.SSL_CERTFILE]} and {tls[Flag.SSL_KEYFILE]}"
        raise StartupError(f"cannot use {files} for HTTPS: {error}") from None


def _listen(host: str, port: int, is_shared: bool = True) -> socket.socket:
    return socket.create_server(
        (host, port),
        family=socket.AF_INET6 if ":" in host else socket.AF_INET,
        backlog=_BACKLOG,
        reuse_port=is_shared,
        dualstack_ipv6=":" in host,
    )


class Listener(Gateway):
    """A gateway that also serves its front end's HTTP routes, with uvicorn."""

    _serving: asyncio.Task[None] | None = None

    async def check(self, listening: Listening) -> None:
        """Check the port and the TLS files, here on the listener's own node."""
        check_port(listening.host, listening.port)
        check_tls(listening.tls)

    async def import_early(self, config: Config | None = None) -> None:
        await self._on_thread(import_module, "raypool.frontend.http.app")

    async def start(self, supervisor: ActorHandle, listening: Listening, is_alone: bool) -> None:
        address = listening.host, listening.port
        # While this listener loads, connections go to the other listeners. A lone listener opens
        # its socket first, so that connections wait instead.
        early = _listen(*address) if is_alone else None
        await self.import_early()
        from raypool.frontend.http.app import connect_routes
        from raypool.frontend.http.middleware import AsBehindServe
        from raypool.frontend.vllm.routers import access_log_options

        app = await connect_routes(supervisor)
        self._frontend = app.state.frontend
        config = uvicorn.Config(
            AsBehindServe(app),
            lifespan="off",
            **access_log_options(app.state.frontend.openai),
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,  # the pool has drained by then
            **listening.tls,
        )
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)  # the pool says when it serves
        config.load()  # which reads the certificate
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([early or _listen(*address)]))

    async def status(self) -> ListenerStatus:
        assert self._serving is not None
        if self._serving.done():
            raise StartupError(f"its HTTP server has stopped: {self._serving.exception()}")
        return await super().status()

    async def close(self) -> None:
        if self._serving is not None:
            self._server.should_exit = True
            await self._serving


def listening_at(host: str, port: int, config: Config) -> Listening:
    return Listening(Listener, frontend_env(config), host, port, _tls_files(config))


def _tls_files(config: Config) -> dict[str, str]:
    """The paths from vLLM's HTTPS options, which have the same names in uvicorn."""
    args = config.engine.args
    files = {name: Path(path).absolute() for name in Flag.FOR_TLS if (path := args.get(name))}
    if files and not files.keys() >= {Flag.SSL_KEYFILE, Flag.SSL_CERTFILE}:
        raise ConfigError("HTTPS needs both ssl_keyfile and ssl_certfile")
    return {name: str(path) for name, path in files.items()}
