"""`raypool check`, which compares a pool's answers with stock vLLM's."""

from pathlib import Path
from typing import Annotated

import typer

from raypool.cli.common import AddressOption
from raypool.cli.settings import DryRun, Words, read_config, show_dry_run


def check(
    context: typer.Context,
    words: Words,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            help="An image file to check with. Repeat the flag for several files. If you give "
            "no image, video or audio, the command generates samples."
        ),
    ] = None,
    video: Annotated[
        list[Path] | None,
        typer.Option(help="A video file to check with. Repeat the flag for several files."),
    ] = None,
    audio: Annotated[
        list[Path] | None,
        typer.Option(help="An audio file to check with. Repeat the flag for several files."),
    ] = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
) -> None:
    """Check that raypool gives the same answers as stock vLLM for a model.

    Sends the same prompts to a pool and then to stock vLLM. Also checks that the vision encoder
    gives the same embeddings with and without CUDA graphs or compilation. Exits with status 1 if a
    check fails.
    """
    config = read_config(words, context)
    if dry_run:
        show_dry_run(config, address)
    from raypool.check import run

    report = run.check(
        config, {"image": image or [], "video": video or [], "audio": audio or []}, address
    )
    run.show(report)
    raise typer.Exit(0 if report.passed else 1)
