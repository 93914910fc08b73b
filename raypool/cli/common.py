"""What the commands share."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from raypool.errors import RaypoolError

AddressOption = Annotated[
    str | None,
    typer.Option(envvar="RAY_ADDRESS", help="A Ray cluster. Without one, Ray runs embedded."),
]


def stop_on_signals() -> None:
    """The first signal unwinds the command. Later ones must not interrupt that clean-up."""

    def stop(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        print("Stopping", file=sys.stderr)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except RaypoolError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
