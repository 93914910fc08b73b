"""Compares a job's input with its output, by one rule.

A row is known by its source file and its id. It is done if the output has it with the hash of its
cells and media. Otherwise it is left to do, and replaces any older answer of its own.
"""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from raypool.batch.cell_files import FileVersion, stamp_if_readable, version_now
from raypool.batch.identity import check_job_identity
from raypool.batch.inputs import Inputs, find_inputs
from raypool.batch.ledger import Ledger, Place, Ticket
from raypool.batch.old_formats import OldParts
from raypool.batch.output import Output, Record, is_current_format, own_columns, records_in
from raypool.batch.settings import Settings, portable
from raypool.batch.sources import FileSource, Row, Source, TableSource, pages_of
from raypool.batch.suffixes import is_pdf_name, may_have_pages
from raypool.batch.survey import Survey, check_columns, output_schema, survey_of
from raypool.batch.tally import ABORTED, CUT, FAILED, Skipped, in_batches
from raypool.batch.text_files import Broken, Unended
from raypool.errors import JobError

ALL_KINDS, ROOT = "all kinds", "input folder"
_PARTS, _MIN_PART_ROWS, _MAX_PART_BYTES = 256, 8, 64 << 20
# A page's vectors can be 1 MB, and an image's embeddings 100 MB.
_MAX_PART_ROWS = {"answers": 1024, "vectors": 256, "embeddings": 16}
_THREADS, _AT_ONCE = 16, 256


@dataclass
class Plan:
    """What one run of a job has to do, and what the output already holds."""

    manifest: dict[str, Any]
    """Empty for a new job."""
    ledger: Ledger
    skipped: Skipped = field(default_factory=Skipped)
    sources: list[Source] = field(default_factory=list)
    schema: pa.Schema = None
    notes: dict[str, Any] = field(default_factory=dict)
    """For the manifest."""
    cut_parts: list[str] = field(default_factory=list)
    done: Counter[str] = field(default_factory=Counter)
    """The outcomes of the rows that are not left to do."""
    retried: Counter[str] = field(default_factory=Counter)
    """The outcomes of the unchanged rows that are done again."""
    changed: int = 0
    has_bodies: bool = False

    @property
    def rows(self) -> int:
        return sum(source.count for source in self.sources)

    @property
    def left(self) -> int:
        return self.rows - self.done.total()


def make_plan(settings: Settings, output: Output, ledger: Ledger) -> Plan:
    """Nothing is written."""
    plan = Plan(manifest := output.manifest(), ledger)
    identity = check_job_identity(settings, output, manifest)
    settings = replace(settings, all_kinds=settings.all_kinds or ALL_KINDS in manifest)
    with ThreadPoolExecutor(_THREADS) as threads:
        try:
            inputs = find_inputs(settings, plan.skipped, manifest.get(ROOT, manifest.get("input")))
        except OSError as error:
            raise JobError(f"cannot read the input: {error}") from None
        stored = _load_output(plan, output, OldParts(output, manifest, inputs, settings), threads)
        try:
            surveys = _find_sources(plan, inputs, settings, threads)
            has_pages = any(isinstance(each, FileSource) and each.pages for each in plan.sources)
            plan.schema = output_schema(settings, surveys, stored, has_pages)
            _pair_unchanged(plan, settings, threads)
        except OSError as error:
            raise JobError(f"cannot read the input: {error}") from None
    _place_the_rest(plan, output, _rows_per_part(settings, plan.rows, surveys))
    plan.has_bodies = any("body" in survey.types for survey in surveys)
    plan.notes = identity | {"input": settings.input_path, ROOT: portable(inputs.folder)}
    plan.notes |= {ALL_KINDS: True} if inputs.has_other_kinds else {}
    plan.notes |= {"dpi": settings.dpi} if any(map(is_pdf_name, inputs.files)) else {}
    if stored is not None:
        _check_same_input(plan, output)
    return plan


def _load_output(
    plan: Plan, output: Output, old: OldParts, threads: ThreadPoolExecutor
) -> pa.Schema | None:
    """Put the output's records into the ledger, and return the columns of its parts."""
    columns = None
    for names in in_batches(output.names(), _THREADS):
        for name, schema in zip(names, threads.map(output.schema, names), strict=True):
            if schema is None:
                plan.cut_parts.append(name)
                plan.skipped.add("file", "a damaged output file, now set aside with a _", name)
                continue
            is_old, columns = not is_current_format(schema), own_columns(schema)
            records = old.records(name, schema) if is_old else records_in(schema)
            plan.ledger.add_part(name, records, is_old)
    return columns


def _find_sources(
    plan: Plan, inputs: Inputs, settings: Settings, threads: ThreadPoolExecutor
) -> list[Survey]:
    def file_source(path: str, known: Record | None) -> FileSource:
        """A document is opened only if it has changed."""
        stamp = stamp_if_readable(inputs.folder.below(path))
        if known and known.pages > 0 and known.media[0].stamp == stamp:
            return FileSource(inputs.folder, path, known.pages, stamp)
        return FileSource(inputs.folder, path, pages_of(inputs.folder.below(path)), stamp)

    documents = [FileSource(inputs.folder, path) for path in inputs.files if may_have_pages(path)]
    paths, known = [d.path for d in documents], [plan.ledger.any_of(d.name) for d in documents]
    counted = dict(zip(paths, threads.map(file_source, paths, known), strict=True))
    plan.sources += (counted.get(path) or FileSource(inputs.folder, path) for path in inputs.files)
    if inputs.files:
        check_columns(Survey(types={"image": set()}), settings, True, plan.skipped)
    surveys = [survey_of(table, settings, plan.skipped) for table in inputs.tables]
    for table, survey in zip(inputs.tables, surveys, strict=True):
        if not survey.rows:
            plan.skipped.add("file", "a table without rows", table.name)
            continue
        plan.sources.append(source := TableSource(table, survey.rows, survey.stamp))
        with table.reading():
            check_columns(survey, settings, not plan.ledger.any_of(source.name), plan.skipped)
    if not plan.sources:
        raise JobError(f"{settings.input} has no rows")
    return surveys


def _pair_unchanged(plan: Plan, settings: Settings, threads: ThreadPoolExecutor) -> None:
    """Find the rows that are done. A file is read only if its size, time or ETag has changed."""
    ledger, now = plan.ledger, lru_cache(_AT_ONCE)(version_now)
    again = {ABORTED, FAILED * settings.retry_errors, CUT * settings.retry_cut}
    for paired in in_batches(_with_same_cells(plan, settings), _AT_ONCE):
        files = [*{(version, row.folder) for _, row, *_, was in paired for version in was.media}]
        found = dict(zip(files, threads.map(lambda pair: now(*pair), files), strict=True))
        for ticket, row, cells, place, was in paired:
            media = [found[version, row.folder] for version in was.media]
            if any(map(_differs, was.media, media)):
                plan.changed += 1
                ledger.mark_changed(place)
                ledger.add_todo(ticket, row.file, row.id, place)
                continue
            if (record := was._replace(cells=cells, media=media, pages=row.pages_in(media))) != was:
                ledger.edit(place, record)
            (plan.retried if was.outcome in again else plan.done)[was.outcome] += 1
            if was.outcome in again:
                ledger.add_todo(ticket, row.file, row.id, place)


def _with_same_cells(
    plan: Plan, settings: Settings
) -> Iterator[tuple[Ticket, Row, str, Place, Record]]:
    """Yield each row that has a record of the same cells, with their hash. The rest are left."""
    ledger, columns = plan.ledger, settings.columns.read
    for index, source in enumerate(plan.sources):
        if ledger.any_of(source.name) is None:  # so there is no need to read it yet
            for number in range(source.count):
                ledger.add_todo(Ticket(index, number), source.name, "")
            continue
        for number, row in enumerate(source.rows(settings)):
            found = ledger.pair_same(row.file, row.id, cells := row.hash(columns))
            found = found or ledger.pair_same(row.file, row.id, row.hash(None))
            if found := found or ledger.pair_same(row.file, row.id, None):
                yield Ticket(index, number), row._replace(cells={}), cells, *found
            else:  # a broken line, or the last of a half-copied table, replaces no answer
                is_cut = isinstance(row.cells, Unended) and source.count < ledger.count(row.file)
                id = "" if is_cut or isinstance(row.cells, Broken) else row.id
                ledger.add_todo(Ticket(index, number), row.file, id)
        source.check_unchanged()


def _differs(was: FileVersion, now: FileVersion) -> bool:
    return was.hash is not None and was.hash != now.hash


def _place_the_rest(plan: Plan, output: Output, rows_per_part: int) -> None:
    """A changed row takes the place of its old answer, and new rows fill new parts in order."""
    free = (Place(name, slot) for name in output.free_names() for slot in range(rows_per_part))
    for ticket, file, id in plan.ledger.unplaced():
        found = plan.ledger.pair_changed(file, id) if id else None
        if found:
            plan.changed += 1
            plan.ledger.mark_changed(found[0])
        plan.ledger.set_place(ticket, found[0] if found else next(free))


def _rows_per_part(settings: Settings, rows: int, surveys: list[Survey]) -> int:
    row_bytes = max(1, sum(survey.nbytes for survey in surveys) // rows)
    limit = min(_MAX_PART_ROWS[settings.kind], max(1, _MAX_PART_BYTES // row_bytes))
    return settings.rows_per_file or min(limit, max(_MIN_PART_ROWS, rows // _PARTS))


def _check_same_input(plan: Plan, output: Output) -> None:
    """Another job's input, given by mistake, must not replace this job's rows."""
    was, now = plan.manifest, plan.notes
    if was["input"] == now["input"] or was.get(ROOT, was["input"]) == now[ROOT]:
        return
    is_known = was["format version"] != "1"  # whose manifest has no path
    if not (plan.done or plan.retried) or (plan.changed and is_known):
        cause = f"{plan.changed:,} rows differ" if plan.changed else "no row is as it was"
        raise JobError(
            f"since {output.folder} was made, the input changed: it is now in {now[ROOT]}, where "
            f"{cause}. For other input, use another --output"
        )
