"""`raypool check`."""

from pathlib import Path
from typing import Annotated

import typer

from raypool.cli.common import AddressOption, plain_errors
from raypool.cli.settings import DryRun, Words, read_config, show_dry_run


def check(
    context: typer.Context,
    words: Words,
    image: Annotated[
        list[Path] | None, typer.Option(help="Use this image, not generated ones. Repeatable.")
    ] = None,
    video: Annotated[list[Path] | None, typer.Option(help="Likewise.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="Likewise.")] = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
) -> None:
    """Compare answers with stock vLLM's, and graphs with eager. Fails if they differ."""
    with plain_errors():
        config = read_config(words, context)
        if dry_run:
            show_dry_run(config, address)
        from raypool.check import run

        report = run.check(
            config, {"image": image or [], "video": video or [], "audio": audio or []}, address
        )
        run.show(report)
    raise typer.Exit(0 if report.passed else 1)
