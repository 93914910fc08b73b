"""One run of a job: plan it, see what is done, do the rest."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError

from raypool.batch.dataset import run_rows
from raypool.batch.identity import CONFIG, check, config_digest, config_identity
from raypool.batch.ledger import Ledger
from raypool.batch.old_formats import OLD_KEYS
from raypool.batch.openai_file import check_free, write_openai_file
from raypool.batch.output import FINGERPRINT, Output
from raypool.batch.plan import Plan, make_plan
from raypool.batch.progress import progress_bar
from raypool.batch.running_pool import RunningPool, open_pool
from raypool.batch.settings import Settings
from raypool.batch.tally import CUT, FAILED
from raypool.batch.worker import Work
from raypool.batch.writer import Writer, mark_parts, prune_parts
from raypool.config import Config
from raypool.errors import JobError
from raypool.runtime.calls import unwrap
from raypool.storage.files import Location
from raypool.storage.lock import locked
from raypool.supervisor import cluster

_RETRY_CUT = "To redo them, pass --retry-cut with a higher --max-tokens."
_RAISE_IN_BODY = "To redo them, raise `max_tokens` in their bodies."
_PRUNE, _SPARED = "--prune deletes them.", "they are kept while their document does not open."
_RESUME = "What was done is kept; run the same command again to resume"


@dataclass
class Summary:
    """The result of one run of a job. Its `str` is the report that the command prints."""

    output: Location
    plan: Plan
    run: Counter[str] = field(default_factory=Counter)
    """The outcomes of this run's rows."""
    saved: Counter[str] = field(default_factory=Counter)
    """The same, as the output holds them."""
    sources: Counter[str] = field(default_factory=Counter)
    seconds: float = 0
    replaced: int = 0
    without_input: int = 0
    retry_failure: str | None = None
    pruned: int | None = None
    has_failed: bool = False
    is_interrupted: bool = False

    @property
    def held(self) -> Counter[str]:
        """The outcomes of the input's rows that are finished."""
        return self.plan.done + self.saved

    def __str__(self) -> str:
        held, run, items = self.held, self.run, self.sources.total()
        gone = "rows that are no longer in the input"
        lines = [
            f"{held.total():,} of {self.plan.rows:,} rows are in {self.output}, "
            f"{held[FAILED]:,} with errors.",
            f"This run: {run.total():,} rows in {self.seconds:.1f} s, {run[FAILED]:,} errors; "
            f"{items:,} images, {items - self.sources['miss']:,} cache hits.",
            *self.plan.skipped.describe(),
        ]
        further = {
            f"{self.replaced:,} rows had changed, and replaced their old answers.": self.replaced,
            f"{held[CUT]:,} answers were cut at --max-tokens or at the context's end. "
            + (_RAISE_IN_BODY if self.plan.has_bodies else _RETRY_CUT): held[CUT],
            f"A cut answer stays, as its new try failed: {self.retry_failure}": self.retry_failure,
            f"Pruned {self.pruned or 0:,} {gone}.": self.pruned is not None,
            f"The output also keeps {self.without_input:,} {gone}. Their `in_input` is false, and "
            + (_PRUNE if self.pruned is None else _SPARED): self.without_input,
            "The job stopped: more rows failed than --max-error-rate allows.": self.has_failed,
            "The `error` column has the causes; --retry-errors does those rows again.": held[
                FAILED
            ],
            f"Interrupted. {_RESUME}.": self.is_interrupted,
        }
        return "\n".join([*lines, *(line for line, applies in further.items() if applies)])


def check_job(config: Config, settings: Settings) -> None:
    """Raise if the job would be refused before its pool starts. Nothing is written."""
    with _plain_errors(settings.folder), closing(Ledger()) as ledger:
        _checked_plan(config, settings, Output(settings.folder), ledger)


def run_job(pool: Config | str, settings: Settings, address: str | None = None) -> Summary:
    """On a pool of its own, or on the running one of this name."""
    say = cluster.print_progress()
    with _plain_errors(settings.folder), ExitStack() as stack:
        Output(settings.folder).manifest()  # so that no lock is left among other files
        output = Output(settings.folder, stack.enter_context(locked(settings.folder, say)))
        plan = _checked_plan(pool, settings, output, stack.enter_context(closing(Ledger())))
        say(
            f"{plan.rows:,} rows, of which {plan.left:,} are left and {plan.changed:,} have changed"
        )
        manifest = {name: v for name, v in plan.manifest.items() if name not in OLD_KEYS}
        manifest |= plan.notes
        asked = {CONFIG: config_digest(pool)} if isinstance(pool, Config) else {}
        running = None
        # A config that has passed the checks before needs no pool to check it again.
        if plan.left or not asked or asked[CONFIG] != manifest.get(CONFIG):
            running = open_pool(pool, address, settings, output, plan, stack)
            manifest |= running.identity | asked
        mark_parts(plan, output)
        output.write_manifest(manifest)

        summary = Summary(output.folder, plan)
        if running and plan.left:
            _run(summary, settings, output, manifest, running, say)
        _finish(summary, settings, output)
    return summary


def _checked_plan(pool: Config | str, settings: Settings, output: Output, ledger: Ledger) -> Plan:
    plan = make_plan(settings, output, ledger)
    if settings.output_format == "openai":
        check_free(Location.of(settings.output), has_begun=bool(plan.manifest))
    if isinstance(pool, Config):
        check(output, plan.manifest, config_identity(pool))
    return plan


def _run(
    summary: Summary,
    settings: Settings,
    output: Output,
    manifest: dict[str, Any],
    running: RunningPool,
    say: Callable[[str], None],
) -> None:
    plan, run, began_s = summary.plan, summary.run, time.monotonic()
    if plan.done:
        say(f"Resuming after {plan.done.total():,} rows")
    plan.schema = running.fitted(plan.schema)
    work = Work(settings, running.resolved, manifest[FINGERPRINT], plan.schema)
    writer = Writer(plan, output, {"format": settings.kind, **running.stamp})
    finished = run_rows(plan, work, running.client, running.width)
    try:
        with progress_bar(plan.rows, plan.done.total()) as show, closing(finished):
            for results in finished:
                running.check_unchanged()
                dpi = {"dpi": settings.dpi} if any(each.has_drawn for _, each in results) else {}
                if (noted := manifest | running.identity | dpi) != manifest:  # as by a new adapter
                    output.write_manifest(manifest := noted)
                run.update(result.record.outcome for _, result in results)
                summary.sources.update(each for _, result in results for each in result.sources)
                writer.add([(plan.ledger.place_of(ticket), result) for ticket, result in results])
                show(run.total(), run[FAILED])
                # Rows that failed before may well fail again, and are no fair sample.
                again = min(run[FAILED], plan.retried[FAILED])
                if settings.too_many_errors(run[FAILED] - again, run.total() - again, False):
                    summary.has_failed = True
                    break
    except KeyboardInterrupt:
        summary.is_interrupted = True
    finally:
        writer.close()
    summary.saved, summary.replaced = writer.saved, writer.replaced
    summary.retry_failure = writer.retry_failure
    summary.seconds = time.monotonic() - began_s


def _finish(summary: Summary, settings: Settings, output: Output) -> None:
    held, summary.without_input = summary.held, sum(summary.plan.ledger.without_input().values())
    if held.total() < summary.plan.rows:
        return
    summary.has_failed = settings.too_many_errors(held[FAILED], held.total(), is_final=True)
    if settings.prune and not summary.has_failed:
        summary.pruned = prune_parts(summary.plan, output)
        summary.without_input -= summary.pruned
    if settings.output_format == "openai":
        summary.output = Location.of(settings.output)
        write_openai_file(output, summary.output)


@contextmanager
def _plain_errors(folder: Location) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise JobError(f"{unwrap(error, 'worker')}. {_RESUME}") from None
    except OSError as error:
        raise JobError(f"cannot use {folder}: {error}") from None
