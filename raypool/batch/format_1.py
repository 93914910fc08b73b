"""Works out what the parts of format 1 were made from, which they do not say themselves.

Their manifest has one digest of the whole input: of the images' names and sizes, or of the tables'
names and contents. The parts stay as they are, and the new manifest holds what is found here.
"""

import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import chain, combinations, islice
from typing import Any

from blake3 import blake3

from raypool.batch.header import candidates, find_header
from raypool.batch.images import hash_of_file
from raypool.batch.inputs import ImageFile, Inputs
from raypool.batch.output import MANIFEST, MIGRATED, Origin, Output, part_numbers
from raypool.batch.settings import Settings
from raypool.batch.survey import Survey
from raypool.batch.tables import Table
from raypool.batch.tally import outcome_of
from raypool.batch.text_files import head_of
from raypool.errors import JobError
from raypool.protocol.keys import fingerprint

_GUESSES = 5000
Rows = list[tuple[str, str]]
"""A part's ids and outcomes."""


def migrate(
    manifest: Mapping[str, Any],
    output: Output,
    inputs: Inputs,
    surveys: Mapping[Table, Survey],
    settings: Settings,
) -> dict[str, Any]:
    """The manifest of today's format."""
    rest = dict(manifest)
    digest, size = rest.pop("input"), rest.pop("rows per file")
    parts = {name: _rows(output, name, settings) for name in output.origins(output.names(), {})}
    if inputs.images:
        origins = _of_images(digest, parts, inputs, output)
    elif not parts:
        origins = {}
    elif tables := _first_tables(digest, surveys):
        rest["input"] = settings.input_path
        origins = _of_tables(size, parts, tables, surveys, settings)
    else:
        raise JobError(
            f"{output.folder} has format 1, and the input changed in a way that it cannot follow. "
            "Run the job once on the tables that it began with, or use another --output"
        )
    return rest | {MIGRATED: {name: asdict(origin) for name, origin in origins.items()}}


def _rows(output: Output, name: str, settings: Settings) -> Rows:
    columns = ["id", "error", "finish_reason" if settings.kind == "answers" else "index"]
    rows = (row for row in output.read(name, columns).to_pylist() if not row.get("index"))
    return [(row["id"], outcome_of(row["error"], row.get("finish_reason"))) for row in rows]


def _of_images(
    digest: str, parts: Mapping[str, Rows], inputs: Inputs, output: Output
) -> dict[str, Origin]:
    """The digest shows if files were only added. Else a file must be older than its row."""
    by_id = {file.name.strip(): file for file in inputs.images}
    ids = {id for rows in parts.values() for id, _ in rows}
    with_rows = [file for id, file in by_id.items() if id in ids]
    is_unchanged = digest in (_images_digest(inputs.images), _images_digest(with_rows))
    began_ns = (output.folder / MANIFEST).info().mtime_ns
    # Times tell nothing unless they show why the digest differs.
    has_times = len(with_rows) < len(ids) or any(f.mtime_ns > began_ns for f in inputs.images)
    origins = {}
    with ThreadPoolExecutor(16) as threads:
        for name, rows in parts.items():
            files, written_ns = [], (output.folder / name).info().mtime_ns
            for id, _ in rows:
                file = by_id.get(id, ImageFile(id, -1, 0))
                is_same = is_unchanged or (has_times and file.mtime_ns < written_ns)
                files.append(file if is_same else file._replace(size=-1))
            hashes = threads.map(
                lambda file: hash_of_file(inputs.folder / file.name) if file.size >= 0 else "",
                files,
            )
            origins[name] = Origin(files=files, hashes=[*hashes], outcomes=_outcomes(rows))
    return origins


def _images_digest(files: Iterable[ImageFile]) -> str:
    listing = "".join(json.dumps([file.name, file.size]) for file in files)
    return fingerprint({"": blake3(listing.encode()).hexdigest()})


def _first_tables(digest: str, surveys: Mapping[Table, Survey]) -> list[Table] | None:
    """Those that the job began with: the oldest, the first by name, or all but any few."""
    tables, counts = [*surveys], range(len(surveys), 0, -1)
    by_age = sorted(tables, key=lambda table: surveys[table].size_and_time[1])
    ends = (order[:n] for n in counts for order in (by_age, tables))
    any_few = chain.from_iterable(combinations(tables, n) for n in counts)
    for guess in chain(ends, islice(any_few, _GUESSES)):
        if fingerprint({table.name: surveys[table].digest for table in guess}) == digest:
            return sorted(guess, key=tables.index)
    return None


def _of_tables(
    size: int,
    parts: Mapping[str, Rows],
    tables: list[Table],
    surveys: Mapping[Table, Survey],
    settings: Settings,
) -> dict[str, Origin]:
    # Format 1 could take a line of data for the header. The rows of such a table are done again.
    misread = {table for table in tables if _was_misread(table, settings)}
    origins = {}
    for name in parts:
        table = tables[part_numbers(name)[0]]
        version = "" if table in misread else surveys[table].version
        origins[name] = Origin(table.name, version, size, outcomes=_outcomes(parts[name]))
    return origins


def _was_misread(table: Table, settings: Settings) -> bool:
    """Format 1's header was the line with the most known names, and then the most names."""
    if table.format != "csv" or not (head := head_of(table.location)):
        return False
    then = max(
        candidates(head, 0, settings.columns),
        key=lambda line: (line.known, len({*line.names} - {""})),
    )
    return then.index != find_header(head, settings.columns, settings.header_line)[0]


def _outcomes(rows: Rows) -> str:
    return "".join(outcome for _, outcome in rows)
