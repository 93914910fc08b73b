"""The rows of an input file: a table's records, a document's pages, or a single image or clip."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from raypool.batch.cell_files import FileVersion, Page, hash_of, on_a_disk
from raypool.batch.rows import as_text, id_of
from raypool.batch.settings import Settings
from raypool.batch.suffixes import is_pdf_name, modality_of
from raypool.batch.tables import Table
from raypool.batch.tally import Skipped
from raypool.batch.text_files import Broken, Cells
from raypool.errors import BadRequestError, JobError
from raypool.media.pages import count_pages
from raypool.media.tiff import is_tiff
from raypool.storage.files import Location, is_passing, retried

UNOPENED = -1
"""The number of pages of a document that does not open. It has one row, for its error."""


class Row(NamedTuple):
    """One row of the input."""

    file: str
    id: str
    cells: Cells | Broken
    folder: Location
    """Where its relative paths begin."""
    page: int | None = None
    pages: int = 0
    stamp: str | None = None
    """Of a document, when its pages were counted."""
    is_file: bool = False
    """Whether the row is a file or a page, and so has no cells but the one that names its file."""

    def hash(self, columns: Collection[str] | None) -> str:
        """Hash the cells of these columns. With `None`, hash all in order, as format 2 did."""

        def plain(cell: Any) -> str:
            return hash_of(cell) if isinstance(cell, bytes) else repr(cell)

        cells = self.cells
        if columns is not None and not isinstance(cells, Broken):
            cells = {n: cells[n] for n in sorted(columns) if cells.get(n) not in (None, "")}
        return "" if self.is_file else hash_of(json.dumps(cells, default=plain).encode())

    def pages_in(self, media: list[FileVersion]) -> int:
        """The count of pages to record with these files. 0 if it was of another version."""
        return self.pages if media and media[0].stamp == self.stamp else 0


@dataclass(frozen=True)
class TableSource:
    """A table, as it was when the job counted its rows."""

    table: Table
    count: int
    stamp: str

    @property
    def name(self) -> str:
        return str(as_text(self.table.name))

    def rows(self, settings: Settings) -> Iterator[Row]:
        name, folder = self.name, self.table.location.parent
        try:
            for number, cells in enumerate(self.table.records(settings, Skipped()), 1):
                known = cells.cells if isinstance(cells, Broken) else cells
                yield Row(name, id_of(known, settings.columns, f"{name}:{number}"), cells, folder)
        except JobError:
            self.check_unchanged()  # it was sound when the job began
            raise

    def check_unchanged(self) -> None:
        if (at := self.table.location).stamp() != self.stamp:
            raise JobError(f"{at} has changed since the job began; run it again")


@dataclass(frozen=True, slots=True)
class FileSource:
    """An image, a clip or a document."""

    folder: Location
    path: str
    pages: int = 0
    """0 unless it is a document."""
    stamp: str | None = None

    @property
    def name(self) -> str:
        return str(as_text(self.path))

    @property
    def count(self) -> int:
        return max(1, self.pages)

    def rows(self, settings: Settings) -> Iterator[Row]:
        column, name = settings.columns.of(modality_of(self.path))[0], self.name
        for page in range(1, self.pages + 1) if self.pages > 0 else [None]:
            cells = {column: Page(self.folder.below(self.path), page, bool(self.pages))}
            id = f"{name}#page={page}" if page else name
            yield Row(name, id, cells, self.folder, page, self.pages, self.stamp, is_file=True)

    def check_unchanged(self) -> None:
        """A file may change. Its rows record the version that they were made from."""


Source: TypeAlias = TableSource | FileSource


def pages_of(file: Location) -> int:
    """The `pages` of a file that may be a document. A TIFF of one page stays an image."""

    def count() -> int:
        with on_a_disk(file) as opened:
            is_document = is_pdf_name(file.name) or is_tiff(opened.read(4))
            opened.seek(0)
            return count_pages(opened) if is_document else 1

    try:
        found = retried(count)
    except (BadRequestError, OSError, ValueError) as error:
        if isinstance(error, OSError) and is_passing(error):
            raise
        return UNOPENED
    return 0 if found < 2 - is_pdf_name(file.name) else found
