"""What `raypool serve` settles before it starts a pool that listens for itself."""

from pathlib import Path

from raypool.config import Config
from raypool.errors import ConfigError
from raypool.frontend.http.environment import frontend_env
from raypool.frontend.http.listener import Listener
from raypool.supervisor.launcher import Listening


def listening_at(host: str, port: int, config: Config) -> Listening:
    return Listening(Listener, host, port, _tls_files(config), frontend_env(config))


def _tls_files(config: Config) -> dict[str, str]:
    """vLLM's options for HTTPS, which are uvicorn's."""
    names = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
    files = {
        name: Path(path).absolute() for name in names if (path := config.engine.args.get(name))
    }
    if files and not files.keys() >= {*names[:2]}:
        raise ConfigError("HTTPS needs both ssl_keyfile and ssl_certfile")
    return {name: str(path) for name, path in files.items()}
