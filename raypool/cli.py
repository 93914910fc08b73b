"""The `raypool` command."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from raypool.config import Config
from raypool.errors import RaypoolError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a model.")]
AddressOption = Annotated[
    str | None,
    typer.Option(envvar="RAY_ADDRESS", help="A Ray cluster. Without one, Ray runs embedded."),
]


@app.callback()
def main() -> None:
    """Serve a vision-language model from vLLM, with its encoder in a pool of Ray actors."""


@app.command()
def serve(
    config: ConfigArgument,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    address: AddressOption = None,
) -> None:
    """Serve the OpenAI chat API until Ctrl-C."""
    with _plain_errors(), contextlib.suppress(KeyboardInterrupt):
        loaded = Config.load(config)
        from raypool import cluster  # importing Ray would slow --help down
        from raypool.serve.app import check_port, listening, serving

        if not address:
            check_port(host, port)
        say = cluster.print_progress()
        with cluster.connected(address, say):
            _stop_on_signals()
            with listening(host, port, embedded=not address), cluster.running(loaded, say):
                say("Starting the HTTP server")
                with serving(loaded.name):
                    say(f"Serving {loaded.model} at http://{host}:{port}/v1 (Ctrl-C stops it)")
                    while True:
                        signal.pause()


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
