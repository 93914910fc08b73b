"""The option, signal handling and error reporting that several commands share."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from raypool.errors import RaypoolError

AddressOption = Annotated[
    str | None,
    typer.Option(
        envvar="RAY_ADDRESS",
        help="The address of a running Ray cluster to use. Without an address, a command "
        "that starts a pool also starts its own Ray on this machine.",
    ),
]


def stop_on_signals() -> None:
    """Make SIGINT and SIGTERM stop the command. Later signals are ignored, so clean-up finishes."""

    def stop(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        print("Stopping", file=sys.stderr)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn a command's `RaypoolError` into a message without a traceback, and exit status 1."""
    try:
        yield
    except RaypoolError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
