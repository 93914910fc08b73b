"""`raypool check`, which compares a pool's answers with stock vLLM's."""

from pathlib import Path
from typing import Annotated

import typer

from raypool.cli.common import AddressOption
from raypool.cli.dry_run import DryRun, Nodes, is_dry_run, show_dry_run
from raypool.cli.settings import Assignments, Words, read_config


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
    assignments: Assignments = None,
    address: AddressOption = None,
    dry_run: DryRun = False,
    nodes: Nodes = None,
) -> None:
    """Check that raypool gives the same answers as stock vLLM for a model.

    Sends the same prompts to a pool and then to stock vLLM. Also checks that the vision encoder
    gives the same embeddings with and without CUDA graphs or compilation. Exits with status 1 if a
    check fails.
    """
    config = read_config(words, context, assignments)
    if is_dry_run(dry_run, nodes):
        show_dry_run(config, address, nodes)
    from raypool.check import run

    report = run.check(
        config, {"image": image or [], "video": video or [], "audio": audio or []}, address
    )
    run.show(report)
    raise typer.Exit(0 if report.passed else 1)
