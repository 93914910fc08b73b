"""`raypool serve`, which runs a pool behind an HTTP server."""

import contextlib
from typing import Annotated

import typer

from raypool.cli.common import AddressOption, stop_on_signals
from raypool.cli.dry_run import DryRun, Nodes, is_dry_run, show_dry_run
from raypool.cli.settings import Assignments, Words, read_command_line

_HOST, _PORT = "127.0.0.1", 8000


def serve(
    context: typer.Context,
    words: Words,
    host: Annotated[
        str | None,
        typer.Option(show_default=_HOST, help="The IP address or host name to listen on."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, show_default=str(_PORT), help="The port to listen on."),
    ] = None,
    assignments: Assignments = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
    nodes: Nodes = None,
) -> None:
    """Serve a model over HTTP, with vLLM's OpenAI-compatible API.

    Also serves vLLM's routes that take and return token ids. Runs until you press Ctrl-C.
    """
    with contextlib.suppress(KeyboardInterrupt):
        config, flags = read_command_line(words, context, assignments=assignments)
        host, port = host or flags.get("host") or _HOST, port or flags.get("port") or _PORT
        from raypool.frontend.http.listener import check_port, check_tls, listening_at
        from raypool.runtime.environment import with_store_rule
        from raypool.supervisor import cluster

        listening = listening_at(host, port, config := with_store_rule(config))
        if not address and not nodes:
            check_port(host, port)
            check_tls(listening.tls)
        if is_dry_run(dry_run, nodes):
            show_dry_run(config, address, nodes, listens=True)
        say = cluster.print_progress()
        with cluster.connected(address, say):
            stop_on_signals()
            with cluster.running(config, say, listening) as supervisor:
                try:
                    url = f"{'https' if listening.tls else 'http'}://{host}:{port}/v1"
                    say(f"Serving {config.served_model_name} at {url} (Ctrl-C stops it)")
                    cluster.watch(supervisor)
                finally:
                    cluster.drain(supervisor)
