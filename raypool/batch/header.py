"""Finds a CSV file's header: the first line that names a column of images, prompts or messages.

A title may name one by chance. So if a later line looks more like the header, the job stops.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass

from raypool.batch.settings import Columns, plain_name
from raypool.errors import JobError

_DELIMITERS = ",;\t|"
BLANKS = f"{_DELIMITERS} \r\n"


@dataclass(frozen=True)
class _Line:
    index: int
    delimiter: str
    names: list[str]
    known: int
    """How many of those the job reads."""

    @property
    def width(self) -> int:
        """Up to its last name."""
        return max(place for place, name in enumerate(self.names, 1) if name)

    def rivals(self, first: "_Line") -> bool:
        """Whether it names more columns than `first`, or could not be a row under it."""
        is_alike = first.width == 1 or self.delimiter == first.delimiter
        return self.known > first.known or (is_alike and self.width > first.width)


def find_header(head: list[str], columns: Columns, line: int | None) -> tuple[int, str]:
    """Its index among the file's first lines, and the delimiter. `line` is the user's word."""
    start = line - 1 if line else 0
    found = candidates(head, start, columns)
    if not found:
        shown = next((text.strip() for text in head[start:] if text.strip()), "")
        raise JobError(
            f"no header names a column {' or '.join(sorted(columns.content - {'body'}))}; "
            f"{f'line {line} is' if line else 'the file begins'} {shown!r:.120}. "
            "--prompt-column and --image-column give other names"
        )
    first = found[0]
    if line and first.index == start:
        return start, first.delimiter
    rows = dict(_rows(head, first.index, first.delimiter))  # not the lines within a quoted cell
    rivals = (each for each in found if each.index > first.index and each.index in rows)
    if later := next((each for each in rivals if each.rivals(first)), None):
        # A title stands alone on its line, which a spreadsheet fills up with empty cells.
        is_filled_up = len(first.names) >= later.width
        is_next = not "".join(head[first.index + 1 : later.index]).strip(BLANKS)
        if first.width == 1 and later.known > 1 and (is_filled_up or is_next):
            return later.index, later.delimiter
        raise _ambiguous(first.index, later.index)
    if first.width == 1:
        _check_lone_name(head, start, first, found)
    for index, cells in _rows(head[: first.index], start, first.delimiter):
        if first.known == 1 < first.width <= sum(map(bool, cells)):  # a header of other names
            raise _ambiguous(index, first.index)
    return first.index, first.delimiter


def _check_lone_name(head: list[str], start: int, first: _Line, found: list[_Line]) -> None:
    """In a table of one column, a title, the header and a row all look alike."""
    filled = [index for index in range(start, len(head)) if head[index].strip(BLANKS)]
    if {first.index - 2, first.index - 1} <= {*filled}:  # a header of another name, and a row
        raise _ambiguous(filled[0], first.index)
    below = next((index for index in filled if index > first.index), None)
    for each in found:
        if each.index == below and each.width == 1 and each.names[0] != first.names[0]:
            raise _ambiguous(first.index, each.index)


def candidates(head: list[str], start: int, columns: Columns) -> list[_Line]:
    """The lines that name a column of content, each under its likeliest delimiter first."""
    found = []
    for delimiter in _DELIMITERS:
        for index, cells in _rows(head, start, delimiter):
            names = [*map(plain_name, cells)]
            # Further down, `video` or `audio` is more likely a value than a name.
            if (columns.content | (columns.clips if index == start else set())).intersection(names):
                found.append(_Line(index, delimiter, names, len(columns.read.intersection(names))))
    return sorted(found, key=lambda each: (each.index, -each.known, -each.width, -len(each.names)))


def _rows(head: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    rows, index = csv.reader(head[start:], delimiter=delimiter), start
    for cells in rows:
        yield index, cells
        index = start + rows.line_num


def _ambiguous(one: int, other: int) -> JobError:
    return JobError(
        f"line {one + 1} and line {other + 1} could each be the header; pass --header-line with "
        "the right one, and --prompt-column or --image-column if its names are not the usual ones"
    )
