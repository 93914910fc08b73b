"""`raypool serve`."""

import contextlib
import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from raypool.cli.common import AddressOption, plain_errors, stop_on_signals
from raypool.config import Config
from raypool.errors import ConfigError

_HOST, _PORT = "127.0.0.1", 8000


def serve(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG [VLLM FLAGS]",
            help="A YAML file or a model, and any flags of `vllm serve`, which override the file.",
        ),
    ],
    host: Annotated[str | None, typer.Option(show_default=_HOST, help="Where to listen.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, show_default=str(_PORT))] = None,
    address: AddressOption = None,
) -> None:
    """Serve vLLM's OpenAI API and token routes until Ctrl-C."""
    with plain_errors(), contextlib.suppress(KeyboardInterrupt):
        config, flags = read_command_line(words)
        host, port = host or flags.get("host") or _HOST, port or flags.get("port") or _PORT
        from raypool.control import cluster
        from raypool.serve.standalone import check_port, listening, serving, tls_files

        tls = tls_files(config)
        if not address:
            check_port(host, port)
        say = cluster.print_progress()
        with cluster.connected(address, say):
            stop_on_signals()
            with (
                listening(host, port, embedded=not address, tls=tls),
                cluster.running(config, say) as supervisor,
            ):
                say("Starting the HTTP server")
                with serving(config):
                    url = f"{'https' if tls else 'http'}://{host}:{port}/v1"
                    say(f"Serving {config.model} at {url} (Ctrl-C stops it)")
                    cluster.watch(supervisor)


def read_command_line(words: Sequence[str]) -> tuple[Config, dict[str, Any]]:
    """The config with the flags applied, and the host and port if a `--config` file gave them."""
    flags: dict[str, Any] = {"model_tag": words[0]}
    if len(words) > 1 or words[0].startswith("-"):
        from raypool.vllm_ext.config.flags import parse_flags  # which imports vLLM

        flags = parse_flags(words)
    model, source = flags.pop("model", None), flags.pop("model_tag", None)
    if not (source or model):
        raise ConfigError("name a model or a YAML file")
    where: dict[str, Any] = {name: flags.pop(name) for name in ("host", "port") if name in flags}
    return Config.load(source or model).with_options(flags).with_keys_from(os.environ), where
