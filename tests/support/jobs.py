"""`raypool batch` and `raypool embed`, with their rows done in the test's own process."""

import asyncio
import pickle

from typer.testing import CliRunner

from raypool.batch import job
from raypool.batch.dataset import read_rows, shares_of
from raypool.cli import app


def rows_left(plan, settings):
    return (pickle.loads(row) for block in read_rows(shares_of(plan), settings) for row in block)


def run_command(*words, status=0):
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert status is None or result.exit_code == status, result.output
    return result.output


def job_runner(monkeypatch):
    """Runs a job on the running pool. Ray Data would take some seconds to start for each."""

    def run_rows(plan, work, client, width):
        for ticket, row in rows_left(plan, work.settings):
            yield [(ticket, asyncio.run(work.do(client, row)))]

    def run(command, input, output, *flags, status=0):
        words = command, "--attach", "default", "--input", input, "--output", output, *flags
        return run_command(*words, status=status)

    monkeypatch.setattr(job, "run_rows", run_rows)
    return run


def without_marks(rows):
    """Output rows as they were before format 4."""
    return [{k: v for k, v in row.items() if k not in ("source_file", "in_input")} for row in rows]
