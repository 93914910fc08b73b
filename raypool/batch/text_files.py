"""CSV and JSON Lines, as people and spreadsheets save them."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeAlias

from raypool.batch.settings import Columns, plain_name
from raypool.errors import JobError
from raypool.storage.files import Location

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30


@dataclass(frozen=True)
class Broken:
    """A row that cannot be read. It fails alone."""

    cause: str
    cells: dict[str, Any]


Record: TypeAlias = dict[str, Any] | Broken


def names_of(headers: Iterable[object], columns: Columns) -> list[str]:
    names = [*map(plain_name, headers)]
    if twice := next((name for name in columns.read if names.count(name) > 1), None):
        raise JobError(f"two columns are called {twice!r}")
    return names


@contextmanager
def _lines(location: Location) -> Iterator[Iterator[str]]:
    with location.system.open_input_stream(location.path) as stream:  # which undoes .gz and .zst
        buffered = io.BufferedReader(stream, 1 << 20)
        is_utf16 = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(buffered, "utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")
        yield map(_checked, enumerate(text, 1))


def _checked(numbered: tuple[int, str]) -> str:
    number, line = numbered
    if "\0" in line or not (line.isascii() or line.encode(errors="ignore").decode() == line):
        raise JobError(f"line {number} is not UTF-8; save the file as UTF-8")
    return line


def read_json_lines(location: Location, columns: Columns) -> Iterator[Record]:
    with _lines(location) as lines:
        for number, line in enumerate(lines, 1):
            if not (line := line.strip("\ufeff").strip()):
                continue
            if number == 1 and (line[0] == "[" or line == "{"):
                raise JobError("this is one JSON value; JSON Lines has one object on each line")
            try:
                if not isinstance(value := json.loads(line), dict):
                    raise ValueError(f"expected an object, got {value!r:.40}")
                yield dict(zip(names_of(value, columns), value.values(), strict=True))
            except (ValueError, RecursionError, JobError) as error:
                yield Broken(f"line {number} is not a valid JSON row: {error}", {})


def read_csv(location: Location, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(1 << 30)  # a cell may hold a data: URI
    with _lines(location) as lines:
        head = [*islice(lines, _TITLE_LINES)]
        start, delimiter = _find_header(head, columns)
        # Strict, or one stray quote would swallow every row after it.
        rows = csv.reader(chain(head[start:], lines), delimiter=delimiter, strict=True)
        ended = 0
        try:
            names = names_of(next(rows), columns)
            for cells in rows:
                ended, record = rows.line_num, dict(zip(names, chain(cells, [""] * len(names))))  # noqa: B905
                if any(cell.strip() for cell in cells[len(names) :]):
                    cause = f"line {start + ended} has {len(cells)} cells for {len(names)} columns"
                    yield Broken(f"{cause}; put quotes around a cell with {delimiter!r}", record)
                elif not any(map(str.strip, cells)) or [*map(plain_name, cells)] == names:
                    continue
                elif lacking := columns.content.intersection(names[len(cells) :]):
                    yield Broken(f"line {start + ended} ends before its {min(lacking)}", record)
                else:
                    yield record
        except csv.Error as error:
            line = start + max(ended, 1) + 1
            raise JobError(f"the quotes in the row at line {line} do not match: {error}") from None


def _find_header(head: list[str], columns: Columns) -> tuple[int, str]:
    """The line and the delimiter that show the most known columns, and then the most columns."""

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([head[choice[0]]], delimiter=choice[1]), [])
        names = {*map(plain_name, cells)} - {""}
        return (len(names & columns.read), len(names)) if names & columns.content else (0, 0)

    choices = [(index, delimiter) for index in range(len(head)) for delimiter in _DELIMITERS]
    best = max(choices, key=score, default=None)
    if best is None or score(best) == (0, 0):
        first = next((line.strip() for line in head if line.strip()), "")
        raise JobError(
            f"no header names a column {' or '.join(sorted(columns.content - {'body'}))}; the file "
            f"begins {first!r:.120}. --prompt-column and --image-column give other names"
        )
    return best
