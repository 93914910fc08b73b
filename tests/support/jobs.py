"""`raypool batch` and `raypool embed` on a running pool."""

from typer.testing import CliRunner

from raypool.batch import job
from raypool.batch.worker import Worker
from raypool.cli import app


def job_runner(pool, monkeypatch):
    """Runs the command with its worker in this process: one of Ray Data's takes 20 s to start."""

    def run_parts(plan, work, width):
        for source in plan.sources:
            yield from map(Worker(work, pool).run, source.parts(work.settings))

    def run(command, input, output, *flags, status=0):
        words = [command, "--attach", "default", "--input", input, "--output", output, *flags]
        result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.setattr(job, "run_parts", run_parts)
    return run
