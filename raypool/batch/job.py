"""One run of a job: plan it, see what is done, do the rest."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from raypool.batch.dataset import Width, run_parts
from raypool.batch.identity import (
    answers_identity,
    config_identity,
    embeddings_identity,
    job_identity,
)
from raypool.batch.openai_file import check_free, write_openai_file
from raypool.batch.output import FINGERPRINT, Output
from raypool.batch.plan import Plan, make_plan
from raypool.batch.progress import progress_bar
from raypool.batch.replaced import drop_replaced
from raypool.batch.settings import Settings
from raypool.batch.tally import Tally
from raypool.batch.worker import Work
from raypool.config import Config
from raypool.errors import JobError
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Measurement
from raypool.runtime.calls import unwrap
from raypool.storage.files import Location, credentials
from raypool.storage.provenance import Provenance
from raypool.supervisor import cluster

# Twice what an engine runs at once by default, so that as many again are being read and encoded.
_ROWS_PER_GPU, _ROWS_PER_CPU_ACTOR = 512, 32
_ROWS_PER_WORKER, _MAX_PARTS_IN_FLIGHT = 1024, 32


@dataclass(frozen=True)
class Summary:
    """The result of one run of a job. Its `str` is the report that the command prints."""

    output: Location
    plan: Plan
    job: Tally
    """Of the input's rows that the output holds."""
    run: Tally
    seconds: float
    failed: bool

    def __str__(self) -> str:
        job, run, rows, gone = self.job, self.run, self.plan.rows, self.plan.gone
        lines = [
            f"{job.rows:,} of {rows:,} rows are in {self.output}, {job.errors:,} with errors.",
            f"This run: {run.rows:,} rows in {self.seconds:.1f} s, {run.errors:,} errors; "
            f"{run.images:,} images, {run.hits:,} cache hits.",
            *self.plan.skipped.describe(),
        ]
        if job.cut:
            lines.append(f"{job.cut:,} answers were cut at --max-tokens or at the context's end.")
        if gone:
            lines.append(f"The output also keeps {gone:,} rows of files that have left the input.")
        if dropped := self.plan.dropped:
            lines.append(f"It no longer has {dropped:,} rows past the ends of tables that shrank.")
        if self.failed:
            lines.append("The job stopped: more rows failed than --max-error-rate allows.")
        if job.errors:
            lines.append("The `error` column has the causes; --retry-errors does those rows again.")
        return "\n".join(lines)


@dataclass(frozen=True)
class RunningPool:
    """What a job must know of the pool that it runs on."""

    resolved: ResolvedModel
    stats: dict[str, Any]
    trained: str | None = None
    """For answers: the checksum of the weights, if a trainer has changed them."""
    measurement: Measurement | None = None
    """For embeddings."""


def run_job(pool: Config | str, settings: Settings, address: str | None = None) -> Summary:
    """On a pool of its own, or on the running one of this name."""
    say, output, target = (
        cluster.print_progress(),
        Output(settings.folder),
        Location.of(settings.output),
    )
    with _plain_errors(output), ExitStack() as stack:
        plan = make_plan(settings)
        say(f"{plan.rows:,} rows, with {len(plan.todo):,} files to write")
        if plan.changed:
            say(f"{len(plan.changed):,} files have changed, such as {plan.changed[0]!r}")
        if settings.output_format == "openai":
            check_free(target, has_begun=bool(plan.manifest))
        if isinstance(pool, Config):
            output.check(plan.manifest, config_identity(pool))
        is_answers = settings.kind == "answers"
        running = _open_pool(pool, address, is_answers, say, stack)
        resolved, provenance = running.resolved, None
        identity = job_identity(settings) | config_identity(resolved.config)
        output.check(plan.manifest, identity)
        if measurement := running.measurement:
            identity |= embeddings_identity(resolved, measurement, output)
            provenance = Provenance(resolved.identity, measurement).dump()
        else:
            identity |= answers_identity(resolved, running.trained, output, plan.manifest)
        output.claim(plan.manifest | identity | plan.notes | {"input": settings.input_path})
        for name in plan.stale:
            (output.folder / name).delete()

        width, rows_in_flight = _width(settings, plan, running.stats)
        work = Work(
            settings,
            resolved,
            identity[FINGERPRINT],
            provenance,
            plan.schema,
            output,
            rows_in_flight,
            credentials(),
        )
        began = time.monotonic()
        job, run, failed = _run(plan, work, width, say)
        if job.rows == plan.rows:
            failed = settings.too_many_errors(job.errors, job.rows, is_final=True)
            plan.gone -= drop_replaced(output, plan.of_gone_tables)
            if settings.output_format == "openai":
                write_openai_file(output, target)
    shown = target if job.rows == plan.rows else output.folder
    return Summary(shown, plan, job, run, time.monotonic() - began, failed)


def check_job(config: Config, settings: Settings) -> None:
    """Raise if the job would be refused before its pool starts. Nothing is written."""
    with _plain_errors(output := Output(settings.folder)):
        output.check(make_plan(settings).manifest, config_identity(config))


def _run(plan: Plan, work: Work, width: Width, say: cluster.Progress) -> tuple[Tally, Tally, bool]:
    """The whole job's tally and this run's, and whether too many errors stopped it."""
    done, run, fresh, failed = dict(plan.done), Tally(), Tally(), False
    if rows := sum(tally.rows for tally in done.values()):
        say(f"Resuming after {rows:,} rows")
    with progress_bar(plan.rows, rows) as show, closing(run_parts(plan, work, width)) as parts:
        for part in parts if plan.sources else ():
            fresh += Tally() if part.name in done else part.run  # retries are no fair sample
            rows += part.whole.rows - done.get(part.name, Tally()).rows
            done[part.name], run = part.whole, run + part.run
            show(rows, run)
            if failed := work.settings.too_many_errors(fresh.errors, fresh.rows, is_final=False):
                break
    return sum(done.values(), Tally()), run, failed


def _open_pool(
    pool: Config | str,
    address: str | None,
    is_answers: bool,
    say: cluster.Progress,
    stack: ExitStack,
) -> RunningPool:
    if isinstance(pool, Config):
        stack.enter_context(cluster.connected(address, say))
        supervisor = stack.enter_context(cluster.running(pool, say))
    else:
        stack.enter_context(cluster.connected(address or "auto", say))
        supervisor = cluster.find(pool)
    handles, stats = ray.get([supervisor.snapshot.remote(), supervisor.stats.remote()])
    resolved, role = handles.info.resolved, "engines" if is_answers else "encoders"
    if not stats[role]:
        raise JobError(f"the pool has no {role}")
    if is_answers:
        return RunningPool(resolved, stats, trained=ray.get(supervisor.trained_weights.remote()))
    try:
        return RunningPool(resolved, stats, measurement=ray.get(supervisor.measure.remote()))
    except RayError as error:
        raise JobError(str(unwrap(error, "supervisor"))) from None


def _width(settings: Settings, plan: Plan, stats: dict[str, Any]) -> tuple[Width, int]:
    """Also the rows in flight for each part."""
    actors = stats["engines" if settings.kind == "answers" else "encoders"]
    on_gpus = settings.kind == "answers" and actors[0]["gpus"]
    rows = settings.concurrency or len(actors) * (_ROWS_PER_GPU if on_gpus else _ROWS_PER_CPU_ACTOR)
    per_worker = min(_ROWS_PER_WORKER, _MAX_PARTS_IN_FLIGHT * plan.rows_per_part)
    workers = max(1, min(-(-rows // per_worker), len(actors), len(plan.todo)))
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
