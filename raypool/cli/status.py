"""`raypool status`, which shows the state of a running pool."""

import json
import os
from typing import Annotated, Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raypool.cli.common import AddressOption
from raypool.config_options import api_key_in
from raypool.errors import UnavailableError
from raypool.supervisor.overview import condition, sections

_URL = "http://127.0.0.1:8000"
_COLOURS = {"healthy": "green", "degraded": "yellow", "draining": "yellow", "down": "red"}


def status(
    url: Annotated[
        str | None,
        typer.Option(
            show_default=_URL,
            help="The URL of the raypool server. Takes precedence over --address.",
        ),
    ] = None,
    address: AddressOption = None,
    name: Annotated[
        str, typer.Option(help="With --address: the pool's name, which is `name` in its config.")
    ] = "default",
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the status as JSON, as GET /v1/pool returns it.")
    ] = False,
) -> None:
    """Show a running pool's processes, queue, cache and latency.

    Exits with status 1 if the pool cannot be reached or cannot serve requests. If the server needs
    an API key, set RAYPOOL_API_KEY.
    """
    stats = _from_ray(address, name) if address and not url else _from_http(url or _URL)
    if as_json:
        print(json.dumps(stats, indent=2))
    else:
        console, state = Console(highlight=False), condition(stats)
        console.print(
            Text.assemble(
                f"{stats['name']} ({stats['served_model_name']}): ", (state, _COLOURS[state])
            )
        )
        for section in sections(stats):
            table = Table(
                *section.header, title=section.title, title_justify="left", box=box.SIMPLE
            )
            for row in section.rows:
                table.add_row(*map(Text, row))
            console.print(table)
    raise typer.Exit(0 if stats["healthy"] else 1)


def _from_http(url: str) -> Any:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1/pool"
    try:
        request = Request(url)
        if key := api_key_in(os.environ):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urlopen(request, timeout=30) as response:
            return json.load(response)
    except (OSError, ValueError) as error:
        hints = {401: "set RAYPOOL_API_KEY", 403: "set RAYPOOL_API_KEY to the server's first key"}
        status = error.code if isinstance(error, HTTPError) else 0
        hint = hints.get(status, "--url names a server, --address a cluster")
        raise UnavailableError(f"cannot read {url}: {error}; {hint}") from None


def _from_ray(address: str, name: str) -> Any:
    import ray

    from raypool.runtime.calls import unwrap
    from raypool.supervisor import cluster

    with cluster.connected(address, lambda _: None):
        try:
            return ray.get(cluster.find(name).stats.remote())
        except ray.exceptions.RayError as error:
            raise unwrap(error, "supervisor") from None
