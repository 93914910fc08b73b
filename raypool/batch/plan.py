"""Compares a job's input with what its output holds, and finds what is left to do."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import pyarrow as pa

from raypool.batch.documents import with_pages
from raypool.batch.format_1 import migrate
from raypool.batch.identity import job_identity
from raypool.batch.images import hash_of_file
from raypool.batch.inputs import ImageFile, Inputs, find_inputs
from raypool.batch.output import MIGRATED, Origin, Output, part_name, part_numbers
from raypool.batch.parts import ImageParts, ImageRow, TableParts
from raypool.batch.settings import Settings
from raypool.batch.suffixes import is_pdf_name
from raypool.batch.survey import Survey, check_columns, output_schema, survey_of
from raypool.batch.tables import Table
from raypool.batch.tally import FAILED, Skipped, Tally
from raypool.errors import JobError

ALL_KINDS = "all kinds"
_PARTS, _MIN_PART_ROWS = 256, 8
_MAX_PART_ROWS = {"answers": 1024, "embeddings": 16}  # an image's rows can be 100 MB
_MAX_PART_BYTES = 64 << 20


@dataclass
class Plan:
    """What one run of a job has to do, and what the output already holds."""

    manifest: dict[str, Any]
    """Empty for a new job."""
    rows: int
    rows_per_part: int
    """For the input that the output has nothing of."""
    schema: pa.Schema
    skipped: Skipped
    notes: dict[str, Any] = field(default_factory=dict)
    """For the manifest, where the input has documents or clips."""
    sources: list[TableParts | ImageParts] = field(default_factory=list)
    done: dict[str, Tally] = field(default_factory=dict)
    """By part, the rows of the input that the output holds."""
    stale: list[str] = field(default_factory=list)
    """Parts to delete: those cut short by a kill, and those past the end of a table that shrank."""
    changed: list[str] = field(default_factory=list)
    """The files that differ from what the output was made from."""
    gone: int = 0
    """The output's rows whose files have left the input."""
    dropped: int = 0
    """The rows past the ends of tables that shrank."""
    of_gone_tables: dict[str, Origin] = field(default_factory=dict)
    """By part."""

    @property
    def todo(self) -> list[str]:
        return [name for source in self.sources for name in source.todo]


def make_plan(settings: Settings) -> Plan:
    output, skipped = Output(settings.folder), Skipped()
    manifest = output.manifest()
    settings = replace(settings, all_kinds=settings.all_kinds or ALL_KINDS in manifest)
    try:
        whole = find_inputs(settings, skipped)
        inputs = replace(whole, images=with_pages(whole.folder, whole.images))
        surveys = {table: survey_of(table, settings, skipped) for table in inputs.tables}
    except OSError as error:
        raise JobError(f"cannot read the input: {error}") from None
    if not (rows := len(inputs.images) + sum(survey.rows for survey in surveys.values())):
        raise JobError(f"{settings.input} has no rows")
    output.check(manifest, job_identity(settings))
    notes: dict[str, Any] = {ALL_KINDS: True} if inputs.has_other_kinds else {}
    if any(is_pdf_name(file.name) for file in inputs.images):
        output.check({"dpi": manifest.get("dpi", settings.dpi)}, {"dpi": settings.dpi})
        notes["dpi"] = settings.dpi
    names = output.names()
    if manifest.get("format version") == "1":
        manifest = migrate(manifest, output, whole, surveys, settings)
    origins = output.origins(names, manifest.get(MIGRATED, {}))
    stored = next((output.schema(name) for name in origins), None)
    versions = {origin.version for origin in origins.values()}
    for table, survey in surveys.items():
        with table.reading():
            if survey.rows:
                check_columns(survey, settings, survey.version not in versions, skipped)
            else:
                skipped.add("file", "a table without rows", table.name)
    if inputs.images:
        check_columns(Survey(types={"image": set()}), settings, True, skipped)
    has_pages = any(file.page for file in inputs.images)
    schema = output_schema(
        settings, [*surveys.values()], stored and stored.remove_metadata(), has_pages
    )
    plan = Plan(manifest, rows, _rows_per_part(settings, rows, surveys.values()), schema, skipped)
    plan.notes = notes
    plan.stale += (name for name in names if name not in origins)
    if any(bool(origin.files) != bool(inputs.images) for origin in origins.values()):
        was, now = ("tables", "images") if inputs.images else ("images", "tables")
        raise _other_input(output, f"it was {was}, and is now {now}")
    if inputs.images:
        _plan_images(plan, inputs, origins, settings)
    else:
        # One that is empty may be in the middle of an export, so its rows stay.
        _plan_tables(plan, {t: s for t, s in surveys.items() if s.rows}, origins, settings)
    if origins:
        _check_same_input(plan, inputs, output, settings)
    return plan


def _rows_per_part(settings: Settings, rows: int, surveys: Iterable[Survey]) -> int:
    row_bytes = max(1, sum(survey.size_and_time[0] for survey in surveys) // rows)
    limit = min(_MAX_PART_ROWS[settings.kind], max(1, _MAX_PART_BYTES // row_bytes))
    return settings.rows_per_file or min(limit, max(_MIN_PART_ROWS, rows // _PARTS))


def _plan_images(
    plan: Plan, inputs: Inputs, origins: Mapping[str, Origin], settings: Settings
) -> None:
    """An image keeps its place in its part. New ones fill the parts that have no file."""
    new, todo = {file.place: file for file in inputs.images}, {}
    # A copy changes a file's time and nothing else.
    stored = (file for origin in origins.values() for file in origin.files)
    touched = {file.name for file in stored if not _is_untouched(file, new.get(file.place, file))}
    with ThreadPoolExecutor(16) as threads:
        found = threads.map(lambda name: hash_of_file(inputs.folder / name), touched)
        hashes = dict(zip(touched, found, strict=True))
    for name, origin in origins.items():
        rows, outcomes = [], ""
        for was, hash, outcome in zip(origin.files, origin.hashes, origin.outcomes, strict=True):
            if (file := new.pop(was.place, None)) is None:
                rows.append(ImageRow(was, hash, is_gone=True))
                plan.gone += 1
            elif _is_untouched(was, file) or hashes[file.name] == hash != "":
                rows.append(ImageRow(file, hash))
                outcomes += outcome
            else:
                rows.append(ImageRow(file))
                plan.changed += [file.name] * (file.page < 2)
        plan.done[name] = Tally.of(outcomes)
        if any(row.hash is None for row in rows) or (settings.retry_errors and FAILED in outcomes):
            todo[name] = rows, True
    files, size = [*new.values()], plan.rows_per_part
    free = (name for number in count() if (name := part_name(0, number)) not in origins)
    for first in range(0, len(files), size):
        todo[next(free)] = [*map(ImageRow, files[first : first + size])], False
    plan.sources += [ImageParts(inputs.folder, todo)] if todo else []


def _is_untouched(was: ImageFile, file: ImageFile) -> bool:
    return (was.size, was.mtime_ns) == (file.size, file.mtime_ns)


def _plan_tables(
    plan: Plan, surveys: Mapping[Table, Survey], origins: Mapping[str, Origin], settings: Settings
) -> None:
    """A table keeps its number and its rows for each file, so its parts stay where they are."""
    stored: dict[int, dict[str, Origin]] = defaultdict(dict)
    for name, origin in origins.items():
        stored[part_numbers(name)[0]][name] = origin
    for table, number in _numbered(surveys, stored):
        survey, earlier = surveys[table], stored.pop(number, {})
        size = next((o.rows_per_file for o in earlier.values()), None) or plan.rows_per_part
        origin = Origin(table.name, survey.version, size)
        if any(each.version != origin.version for each in earlier.values()):
            plan.changed.append(table.name)
            plan.dropped += max(0, sum(len(o.outcomes) for o in earlier.values()) - survey.rows)
        todo: dict[str, bool | None] = {}
        for name in (part_name(number, n) for n in range(-(-survey.rows // size))):
            if (was := earlier.pop(name, None)) is None or was.version != origin.version:
                todo[name] = None if was is None else False
                continue
            plan.done[name] = Tally.of(was.outcomes)
            if was.table != table.name or (settings.retry_errors and FAILED in was.outcomes):
                todo[name] = True
        plan.stale += earlier
        if todo:
            found = survey.rows, survey.size_and_time, survey.digest
            plan.sources.append(TableParts(table, number, *found, origin, todo))
    plan.of_gone_tables = {name: o for parts in stored.values() for name, o in parts.items()}
    plan.gone = sum(len(origin.outcomes) for origin in plan.of_gone_tables.values())


def _numbered(
    surveys: Mapping[Table, Survey], stored: Mapping[int, Mapping[str, Origin]]
) -> Iterable[tuple[Table, int]]:
    """A table is known by its name, or after a renaming by its content."""
    left, numbers = dict(stored), {}
    for kind in ("table", "version"):
        known = {getattr(o, kind): number for number, parts in left.items() for o in parts.values()}
        for table, survey in surveys.items():
            number = known.get(table.name if kind == "table" else survey.version)
            if table not in numbers and number is not None and number in left:
                numbers[table] = number
                del left[number]
    free = (number for number in count() if number not in stored)
    return [(table, numbers[table] if table in numbers else next(free)) for table in surveys]


def _check_same_input(plan: Plan, inputs: Inputs, output: Output, settings: Settings) -> None:
    """Another job's input, given by mistake, must not replace this one's rows."""
    was = plan.manifest.get("input")
    if was is None or was != settings.input_path:
        if was and plan.changed:
            raise _other_input(output, f"it was {was}, whose {plan.changed[0]} differs")
        if not any(tally.rows for tally in plan.done.values()):
            raise _other_input(output, f"{settings.input} has no file as it was")
    if inputs.is_one_file and plan.changed and not settings.retry_errors:
        cause = f"{plan.changed[0]} differs. If it was only repaired or extended, pass "
        raise _other_input(output, f"{cause}--retry-errors to do its new, changed and failed rows")


def _other_input(output: Output, cause: str) -> JobError:
    return JobError(
        f"since {output.folder} was made, the input changed: {cause}. "
        "For other input, use another --output"
    )
