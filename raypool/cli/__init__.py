"""The `raypool` command. Each command imports Ray late, so that `--help` is quick."""

import typer

from raypool.cli import bench, check, jobs, serve, status
from raypool.cli.common import plain_errors

app = typer.Typer(
    help="Run a vision-language model on vLLM, with its vision encoder in a pool of Ray actors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, jobs.batch, jobs.index, jobs.embed, check.check, bench.bench):
    # The unknown options are vLLM's flags.
    app.command(context_settings={"ignore_unknown_options": True})(plain_errors()(command))
app.command()(plain_errors()(status.status))
