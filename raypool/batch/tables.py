"""One table of a job's input, as a stream of records."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from raypool.batch.settings import Columns, Settings
from raypool.batch.tally import Skipped
from raypool.batch.text_files import Broken, Cells, names_of, read_csv, read_json_lines
from raypool.errors import JobError
from raypool.storage.files import Location

Format: TypeAlias = Literal["parquet", "jsonl", "csv"]


@dataclass(frozen=True)
class Table:
    """One input file in Parquet, JSON Lines or CSV."""

    location: Location
    name: str
    """Its path in the input's folder."""
    format: Format

    def records(self, settings: Settings, skipped: Skipped) -> Iterator[Cells | Broken]:
        with self.reading():
            match self.format:
                case "parquet":
                    yield from self._parquet_records(settings.columns)
                case "jsonl":
                    yield from read_json_lines(self.location, settings.columns, skipped)
                case "csv":
                    yield from read_csv(
                        self.location, settings.columns, settings.header_line, skipped
                    )

    def parquet(self) -> pq.ParquetFile:
        # With a buffer, a row group is read a page at a time, however large it is.
        system, path = self.location.system, self.location.path
        return pq.ParquetFile(path, filesystem=system, buffer_size=1 << 20, pre_buffer=False)

    def _parquet_records(self, columns: Columns) -> Iterator[Cells | Broken]:
        with self.parquet() as file:
            headers = file.schema_arrow.names
            pairs = zip(names := names_of(headers, columns), headers, strict=True)
            read = columns.read - columns.unread_clips(names)
            wanted = {name: header for name, header in pairs if name in read}
            for batch in file.iter_batches(32, columns=[*wanted.values()], use_threads=False):
                for row in batch.to_pylist():
                    yield {name: row[header] for name, header in wanted.items()}

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (JobError, pa.ArrowInvalid, UnicodeError) as error:
            if str(error).startswith(str(self.location)):
                raise
            raise JobError(f"{self.location}: {error}") from None
