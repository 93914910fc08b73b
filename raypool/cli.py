"""The `raypool` command."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from raypool.config import Config
from raypool.errors import ConfigError, RaypoolError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_HOST, _PORT = "127.0.0.1", 8000

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a model.")]
AddressOption = Annotated[
    str | None,
    typer.Option(envvar="RAY_ADDRESS", help="A Ray cluster. Without one, Ray runs embedded."),
]


@app.callback()
def main() -> None:
    """Serve a vision-language model from vLLM, with its encoder in a pool of Ray actors."""


@app.command(context_settings={"ignore_unknown_options": True})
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
    with _plain_errors(), contextlib.suppress(KeyboardInterrupt):
        config, flags = read_command_line(words)
        host, port = host or flags.get("host") or _HOST, port or flags.get("port") or _PORT
        from raypool import cluster  # importing Ray would slow --help down
        from raypool.serve.app import check_port, listening, serving, tls_files

        tls = tls_files(config)
        if not address:
            check_port(host, port)
        say = cluster.print_progress()
        with cluster.connected(address, say):
            _stop_on_signals()
            with listening(host, port, embedded=not address, tls=tls), cluster.running(config, say):
                say("Starting the HTTP server")
                with serving(config.name):
                    url = f"{'https' if tls else 'http'}://{host}:{port}/v1"
                    say(f"Serving {config.model} at {url} (Ctrl-C stops it)")
                    while True:
                        signal.pause()


def read_command_line(words: Sequence[str]) -> tuple[Config, dict[str, Any]]:
    """The config with the flags applied, and the host and port if a `--config` file gave them."""
    flags: dict[str, Any] = {"model_tag": words[0]}
    if len(words) > 1 or words[0].startswith("-"):
        from raypool.engine.flags import parse_flags  # which imports vLLM

        flags = parse_flags(words)
    model, source = flags.pop("model", None), flags.pop("model_tag", None)
    if not (source or model):
        raise ConfigError("name a model or a YAML file")
    where: dict[str, Any] = {name: flags.pop(name) for name in ("host", "port") if name in flags}
    return Config.load(source or model).with_options(flags).with_keys_from(os.environ), where


@app.command()
def check(
    config: ConfigArgument,
    image: Annotated[
        list[Path] | None, typer.Option(help="Use this image, not generated ones. Repeatable.")
    ] = None,
    address: AddressOption = None,
) -> None:
    """Compare answers with stock vLLM's, and graphs with eager. Fails if they differ."""
    with _plain_errors():
        loaded = Config.load(config)
        from raypool import check

        report = check.check(loaded, image or [], address)
        check.show(report)
    raise typer.Exit(0 if report.passed else 1)


def _stop_on_signals() -> None:
    """The first signal unwinds the command. Later ones must not interrupt that clean-up."""

    def stop(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        print("Stopping", file=sys.stderr)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except RaypoolError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
