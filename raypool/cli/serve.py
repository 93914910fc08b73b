"""`raypool serve`."""

import contextlib
from typing import Annotated

import typer

from raypool.cli.common import AddressOption, plain_errors, stop_on_signals
from raypool.cli.settings import DryRun, Words, read_command_line, show_dry_run

_HOST, _PORT = "127.0.0.1", 8000


def serve(
    context: typer.Context,
    words: Words,
    host: Annotated[str | None, typer.Option(show_default=_HOST, help="Where to listen.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, show_default=str(_PORT))] = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
) -> None:
    """Serve vLLM's OpenAI API and token routes until Ctrl-C."""
    with plain_errors(), contextlib.suppress(KeyboardInterrupt):
        config, flags = read_command_line(words, context)
        host, port = host or flags.get("host") or _HOST, port or flags.get("port") or _PORT
        from raypool.control import cluster
        from raypool.serve.app import ingress_env
        from raypool.serve.standalone import check_port, listening, serving, tls_files

        tls = tls_files(config)
        ingress_env(config)  # which checks vLLM's switches
        if dry_run:
            show_dry_run(config, address)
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
