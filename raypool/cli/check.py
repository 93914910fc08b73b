"""`raypool check`."""

from pathlib import Path
from typing import Annotated

import typer

from raypool.cli.common import AddressOption, ConfigArgument, plain_errors
from raypool.config import Config


def check(
    config: ConfigArgument,
    image: Annotated[
        list[Path] | None, typer.Option(help="Use this image, not generated ones. Repeatable.")
    ] = None,
    address: AddressOption = None,
) -> None:
    """Compare answers with stock vLLM's, and graphs with eager. Fails if they differ."""
    with plain_errors():
        loaded = Config.load(config)
        from raypool.check import run

        report = run.check(loaded, image or [], address)
        run.show(report)
    raise typer.Exit(0 if report.passed else 1)
