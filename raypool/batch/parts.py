"""The work that is left, cut into parts. A part becomes one output file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from raypool.batch.images import Page
from raypool.batch.inputs import ImageFile
from raypool.batch.output import Origin, part_name
from raypool.batch.settings import Settings
from raypool.batch.suffixes import modality_of
from raypool.batch.tables import Table
from raypool.batch.tally import Skipped
from raypool.batch.text_files import Record
from raypool.errors import JobError
from raypool.storage.files import Location


class Row(NamedTuple):
    """One row of the input, as a worker receives it."""

    default_id: str
    record: Record | None
    """`None` for an image that has left the input. Its row stays."""
    is_same: bool
    """Whether the part's file is known to hold a row for this very record, in this place."""


@dataclass(frozen=True)
class Part:
    """A group of input rows that a worker turns into one output file."""

    name: str
    rows: list[Row]
    folder: Location
    """Where relative image paths begin."""
    origin: Origin
    has_file: bool


@dataclass(frozen=True)
class TableParts:
    """The parts of one input table that are left to do."""

    table: Table
    number: int
    rows: int
    size_and_time: tuple[int, int]
    digest: str
    origin: Origin
    todo: Mapping[str, bool | None]
    """For each part: whether its file is of this very table, or `None` if it has no file."""

    def parts(self, settings: Settings) -> Iterator[Part]:
        table, size, remaining = self.table, self.origin.rows_per_file or 1, len(self.todo)
        changed = JobError(f"{table.location} has changed since the job began; run it again")
        if self.table.size_and_time() != self.size_and_time or table.digest() != self.digest:
            raise changed
        records = enumerate(table.records(settings, Skipped()), 1)
        for number, first in enumerate(range(0, self.rows, size)):
            try:
                chunk, name = [*islice(records, size)], part_name(self.number, number)
            except JobError:  # it was sound when the job began
                raise changed from None
            if name not in self.todo:
                continue
            is_whole = len(chunk) == min(size, self.rows - first)
            if not is_whole or table.size_and_time() != self.size_and_time:
                raise changed
            is_same = self.todo[name]
            rows = [Row(f"{table.name}:{n}", record, bool(is_same)) for n, record in chunk]
            yield Part(name, rows, table.location.parent, self.origin, is_same is not None)
            if not (remaining := remaining - 1):
                return


class ImageRow(NamedTuple):
    """One media file or page in a part, and how it compares with what the output already holds."""

    file: ImageFile
    hash: str | None = None
    """If its row was made from this very file."""
    is_gone: bool = False


@dataclass(frozen=True)
class ImageParts:
    """They hold the names that the plan saw, so a file that comes later waits for the next run."""

    folder: Location
    todo: Mapping[str, tuple[list[ImageRow], bool]]
    """For each part: its images, and whether it has a file."""

    def parts(self, settings: Settings) -> Iterator[Part]:
        for name, (images, has_file) in self.todo.items():
            rows = []
            for file, hash, is_gone in images:
                column, at = (
                    settings.columns.of(modality_of(file.name))[0],
                    file.within(self.folder),
                )
                cell = Page(at, file.page if file.page > 0 else None) if file.page else at
                rows.append(Row(file.id, None if is_gone else {column: cell}, hash is not None))
            origin = Origin(files=[i.file for i in images], hashes=[i.hash or "" for i in images])
            yield Part(name, rows, self.folder, origin, has_file)
