"""CSV and JSON Lines, as people and spreadsheets save them."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeAlias

import webencodings

from raypool.batch.header import BLANKS, find_header
from raypool.batch.settings import Columns, plain_name
from raypool.batch.tally import Skipped
from raypool.errors import JobError
from raypool.storage.files import Location

_TITLE_LINES = 30
Cells: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Broken:
    """A row that cannot be read. It fails alone."""

    cause: str
    cells: Cells


class Unended(Cells):
    """A CSV file's last row, if no line break follows it. A copy of the file may be under way."""


def names_of(headers: Iterable[object], columns: Columns) -> list[str]:
    names = [*map(plain_name, headers)]
    if twice := next((name for name in columns.read if names.count(name) > 1), None):
        raise JobError(f"two columns are called {twice!r}")
    return names


@contextmanager
def _lines(location: Location) -> Iterator[Iterator[str]]:
    with location.system.open_input_stream(location.path) as stream:  # which undoes .gz and .zst
        buffered = io.BufferedReader(stream, 1 << 20)
        _, encoding = webencodings.decode(buffered.peek(3)[:3], "utf-8")  # by its byte-order mark
        text = io.TextIOWrapper(buffered, encoding.codec_info.name, "surrogateescape")
        yield map(_checked, enumerate(text, 1))


def _checked(numbered: tuple[int, str]) -> str:
    number, line = numbered
    if "\0" in line:
        raise JobError(f"line {number} has a NUL character; save the file as UTF-8 text")
    if not (line.isascii() or line.encode(errors="ignore").decode() == line):
        raise JobError(f"line {number} is not UTF-8; save the file as UTF-8")
    return line.removeprefix("\ufeff")  # files that were joined keep their marks


def read_json_lines(
    location: Location, columns: Columns, skipped: Skipped
) -> Iterator[Cells | Broken]:
    with _lines(location) as lines:
        for number, line in enumerate(lines, 1):
            if not (line := line.strip()):
                skipped.add("line", "blank", f"{location.name}:{number}")
                continue
            if number == 1 and (line[0] == "[" or line == "{"):
                raise JobError("this is one JSON value; JSON Lines has one object on each line")
            try:
                if not isinstance(value := json.loads(line), dict):
                    raise ValueError(f"expected an object, got {value!r:.40}")
                yield dict(zip(names_of(value, columns), value.values(), strict=True))
            except (ValueError, RecursionError, JobError) as error:
                yield Broken(f"line {number} is not a valid JSON row: {error}", {})


def head_of(location: Location) -> list[str]:
    """The lines among which the header is looked for."""
    with _lines(location) as lines:
        return [*islice(lines, _TITLE_LINES)]


def read_csv(
    location: Location, columns: Columns, header_line: int | None, skipped: Skipped
) -> Iterator[Cells | Broken]:
    csv.field_size_limit(1 << 30)  # a cell may hold a data: URI
    with _lines(location) as lines:
        head = [*islice(lines, header_line or _TITLE_LINES)]
        if not head:
            return
        start, delimiter = find_header(head, columns, header_line)
        for number, line in enumerate(head[:start], 1):
            reason = "above the header" if line.strip(BLANKS) else "blank"
            skipped.add("line", reason, f"{location.name}:{number}")
        last = ""
        # Strict, or one stray quote would swallow every row after it.
        rows = csv.reader(
            (last := line for line in chain(head[start:], lines)),
            delimiter=delimiter,
            skipinitialspace=f"{delimiter} " in head[start],  # as people type a table
            strict=True,
        )
        end = start + 1
        try:
            names = names_of(next(rows), columns)
            named = {*names} - {""}
            width = max(place for place, name in enumerate(names, 1) if name)
            for cells in rows:
                end = start + rows.line_num
                record = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
                if any(cell.strip() for cell in cells[len(names) :]):
                    cause = f"line {end} has {len(cells)} cells for {len(names)} columns"
                    yield Broken(f"{cause}; put quotes around a cell with {delimiter!r}", record)
                elif not any(map(str.strip, cells)):
                    skipped.add("line", "blank", f"{location.name}:{end}")
                elif (as_names := [*map(plain_name, cells)]) == names:
                    skipped.add("line", "the header again", f"{location.name}:{end}")
                elif len(named) > 1 and {*as_names} - {""} == named:
                    raise JobError(
                        f"line {end} is the header in another order; keep such tables apart, "
                        "and name their folder as --input"
                    )
                elif lacking := columns.content.intersection(names[len(cells) :]):
                    yield Broken(f"line {end} ends before its {min(lacking)}", record)
                else:
                    if any(map(str.strip, cells[width:])):
                        skipped.add("cell", "past the last named column", f"{location.name}:{end}")
                    yield record if last.endswith("\n") else Unended(record)
        except csv.Error as error:
            raise JobError(
                f"the quotes in the row at line {end + 1} do not match: {error}. "
                'A cell that begins with " must end with one, and have each inner one doubled'
            ) from None
