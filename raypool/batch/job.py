"""One run of a job: plan it, see what is done, do the rest."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from raypool.batch.dataset import Width, run_parts
from raypool.batch.output import Output, Tally, config_identity, job_identity, pool_identity
from raypool.batch.plan import Plan, make_plan
from raypool.batch.progress import progress_bar
from raypool.batch.settings import Settings
from raypool.batch.worker import Work
from raypool.config import Config
from raypool.control import cluster
from raypool.errors import JobError
from raypool.rpc.actor import unwrap
from raypool.storage.files import Location, credentials
from raypool.types import Resolved

# Twice what an engine runs at once by default, so that as many again are being read and encoded.
_ROWS_PER_GPU, _ROWS_PER_CPU_ACTOR = 512, 32
_ROWS_PER_WORKER, _MAX_PARTS_IN_FLIGHT = 1024, 32


@dataclass(frozen=True)
class Summary:
    output: Location
    rows: int
    job: Tally
    """Of all that the output holds."""
    run: Tally
    seconds: float
    failed: bool

    def __str__(self) -> str:
        job, run = self.job, self.run
        lines = [
            f"{job.rows:,} of {self.rows:,} rows are in {self.output}, {job.errors:,} with errors.",
            f"This run: {run.rows:,} rows in {self.seconds:.1f} s, {run.errors:,} errors; "
            f"{run.images:,} images, {run.hits:,} cache hits.",
        ]
        if self.failed:
            lines.append("The job stopped: more rows failed than --max-error-rate allows.")
        if job.errors:
            lines.append("The `error` column has the causes; --retry-errors does those rows again.")
        return "\n".join(lines)


def run_job(pool: Config | str, settings: Settings, address: str | None = None) -> Summary:
    """On a pool of its own, or on the running one of this name."""
    say, plan, output = (
        cluster.print_progress(),
        make_plan(settings),
        Output(Location.of(settings.output)),
    )
    names = [name for index in range(len(plan.inputs)) for name in plan.parts(index)]
    first = plan.inputs[0][0]
    say(f"{plan.rows:,} rows ({first.format}) for {len(names):,} files")
    if plan.skipped:
        kinds = (f"{count:,} {end or 'without a suffix'}" for end, count in plan.skipped.items())
        say(f"Not read: {', '.join(kinds)}")
    with _plain_errors(output), ExitStack() as stack:
        identity = job_identity(settings, plan)
        output.check(identity | (config_identity(pool) if isinstance(pool, Config) else {}))
        resolved, stats = _open_pool(pool, address, say, stack)
        is_answers, config = settings.kind == "answers", resolved.config
        if not stats["engines" if is_answers else "encoders"]:
            raise JobError(f"the pool has no {'engines' if is_answers else 'encoders'}")
        identity |= config_identity(config) | pool_identity(
            config, resolved.fingerprint, is_answers
        )
        output.claim(identity)

        done = output.done(plan)
        redo = {name for name in done if settings.retry_errors and done[name].errors}
        todo = {name: name in redo for name in names if name not in done or name in redo}
        already = sum(tally.rows for name, tally in done.items() if name not in redo)
        if done:
            say(f"Resuming after {already:,} rows")
        width, rows_in_flight = _width(settings, plan, stats, len(todo))
        work = Work(settings, resolved, plan.schema, output, rows_in_flight, credentials())
        run, fresh, failed, began = Tally(), Tally(), False, time.monotonic()
        with (
            progress_bar(plan.rows, already) as show,
            closing(run_parts(plan, todo, work, width)) as parts,
        ):
            for name, tally in parts if todo else ():
                fresh += Tally() if name in redo else tally  # retries are no fair sample
                done[name], run = tally, run + tally
                show(run)
                if failed := settings.too_many_errors(fresh.errors, fresh.rows, is_final=False):
                    break
    job = sum(done.values(), Tally())
    if job.rows == plan.rows:
        failed = settings.too_many_errors(job.errors, job.rows, is_final=True)
    return Summary(output.folder, plan.rows, job, run, time.monotonic() - began, failed)


def _open_pool(
    pool: Config | str, address: str | None, say: cluster.Progress, stack: ExitStack
) -> tuple[Resolved, dict[str, Any]]:
    if isinstance(pool, Config):
        stack.enter_context(cluster.connected(address, say))
        supervisor = stack.enter_context(cluster.running(pool, say))
    else:
        stack.enter_context(cluster.connected(address or "auto", say))
        supervisor = cluster.find(pool)
    handles, stats = ray.get([supervisor.handles.remote(), supervisor.stats.remote()])
    return handles.info.resolved, stats


def _width(settings: Settings, plan: Plan, stats: dict[str, Any], parts: int) -> tuple[Width, int]:
    """Also the rows in flight for each part."""
    actors = stats["engines" if settings.kind == "answers" else "encoders"]
    on_gpus = settings.kind == "answers" and actors[0]["gpus"]
    rows = settings.concurrency or len(actors) * (_ROWS_PER_GPU if on_gpus else _ROWS_PER_CPU_ACTOR)
    per_worker = min(_ROWS_PER_WORKER, _MAX_PARTS_IN_FLIGHT * plan.rows_per_part)
    workers = max(1, min(-(-rows // per_worker), len(actors), parts))
    # With two or more, the tail of one part overlaps the head of the next.
    in_flight = min(rows, _MAX_PARTS_IN_FLIGHT, max(2, rows // workers // plan.rows_per_part))
    return Width(workers, in_flight), max(1, rows // workers // in_flight)


@contextmanager
def _plain_errors(output: Output) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause = unwrap(error, "job's worker")
        raise JobError(f"{cause}. What was done is kept; run the same command again") from None
    except OSError as error:
        raise JobError(f"cannot use {output.folder}: {error}") from None
