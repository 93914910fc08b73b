"""A job's output folder: a manifest that says which job it is, and Parquet files called parts.

A part's footer has a record of what each of its rows was made from, and a part is written whole or
not at all. So the folder is the only account of a job's progress.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from raypool.batch.cell_files import FileVersion
from raypool.batch.tally import FAILED
from raypool.errors import JobError
from raypool.storage.files import Location, retried
from raypool.storage.formats import READABLE, VERSION, modalities_of, stamp_of, with_stamp

MANIFEST = "_job.json"  # Parquet readers skip a name that begins with an underscore
FINGERPRINT = "encoder fingerprint"
_PART = re.compile(r"part-(\d{5,})-\d{6,}\.parquet")


class Record(NamedTuple):
    """What the output knows of one input row."""

    file: str
    id: str
    cells: str | None
    """The hash of the row's cells. `None` if an earlier format has none, so that any will do."""
    media: list[FileVersion]
    outcome: str
    pages: int = 0
    """How many pages the row's file has, if the row is one of them."""
    in_input: bool = True

    @classmethod
    def load(cls, fields: list[Any]) -> "Record":
        record = cls(*fields)
        return record._replace(media=[FileVersion(*each) for each in record.media])


@dataclass
class Part:
    """The content of one Parquet file, without the two columns that come from its records."""

    table: pa.Table
    records: list[Record]
    stamp: dict[str, str]

    @property
    def spans(self) -> list[range]:
        """The table's rows for each record. Embeddings have one for each item of the input row."""
        has_items = self.stamp["format"] == "embeddings"
        places = self.table["index"].to_pylist() if has_items else [0] * len(self.table)
        starts = [row for row, place in enumerate(places) if not place]
        return [*map(range, starts, [*starts[1:], len(places)])]


class Output:
    """Reads and writes the files of an output folder."""

    def __init__(self, folder: Location, check_lock: Callable[[], None] = lambda: None) -> None:
        self.folder, self._check_lock = folder, check_lock

    def manifest(self) -> dict[str, Any]:
        """Empty if no job has begun. Raises if the folder holds anything else."""
        if self.folder.info().type == fs.FileType.File:
            raise JobError(f"{self.folder} is a file; --output names a folder")
        try:
            manifest = json.loads((self.folder / MANIFEST).read())
        except (FileNotFoundError, ValueError):  # not yet written, or killed while it was
            names = (entry.base_name for entry in self.folder.entries())
            if other := next((n for n in names if n != MANIFEST and n[0] != "."), None):
                raise JobError(
                    f"{self.folder} holds {other}, which no job wrote; use an empty folder"
                ) from None
            return {}
        if (version := manifest.get("format version")) not in READABLE:
            raise JobError(f"{self.folder} has format version {version}; upgrade raypool")
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        text = json.dumps({**manifest, "format version": VERSION}, indent=2, default=str)
        if json.loads(text) != self.manifest():
            self._check_lock()
            (self.folder / MANIFEST).write(lambda: [text.encode()])

    def names(self) -> list[str]:
        return [e.base_name for e in self.folder.entries() if _PART.fullmatch(e.base_name)]

    def free_names(self) -> Iterator[str]:
        """The names for new parts, which first fill the gaps that a killed run has left."""
        taken = set(names := self.names())
        series = _PART.findall(names[-1])[0] if names else "00000"  # earlier formats had several
        return (name for n in count() if (name := f"part-{series}-{n:06}.parquet") not in taken)

    def schema(self, name: str) -> pa.Schema | None:
        """`None` if the part was cut short, as an earlier release may have left one."""
        part = self.folder / name
        try:
            return retried(lambda: pq.read_schema(part.path, filesystem=part.system))
        except pa.ArrowInvalid:
            return None

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        part = self.folder / name
        try:
            return retried(lambda: pq.ParquetFile(part.path, filesystem=part.system).read(columns))
        except (OSError, pa.ArrowInvalid) as error:
            cause = f"cannot read {part}: {error}"
            raise JobError(f"{cause}. If it is damaged, delete it to do its rows again") from None

    def read(self, name: str, records: list[Record] | None = None) -> Part:
        """Read a part. `records` take the place of those in its footer."""
        table = self.table(name)
        own = table.select(own_columns(table.schema).names)
        return Part(own, records or records_in(table.schema), stamp_of(table.schema))

    def write(self, name: str, part: Part) -> None:
        """Write a part, or delete it if it has no rows."""
        self._check_lock()
        if not (records := part.records):
            return (self.folder / name).delete()
        table = part.table
        of_row = [record for record, span in zip(records, part.spans, strict=True) for _ in span]
        for column, cells in {
            "source_file": pa.array([record.file for record in of_row], pa.string()),
            "in_input": pa.array([record.in_input for record in of_row], pa.bool_()),
        }.items():
            while column in table.column_names:  # a kept column has this name
                column = f"_{column}"
            table = table.append_column(column, cells)
        stamp: dict[str, object] = {**part.stamp, "format_version": VERSION, "rows": len(records)}
        stamp |= {
            "errors": sum(r.outcome == FAILED for r in records),
            "origin": json.dumps(records),
        }
        if stamp["format"] == "embeddings":
            stamp["modalities"] = modalities_of(table)
        sink, metadata = pa.BufferOutputStream(), with_stamp(table.schema, **stamp).metadata
        pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
        written = sink.getvalue()
        (self.folder / name).write(lambda: [written])


def is_current_format(schema: pa.Schema) -> bool:
    return stamp_of(schema).get("format_version") == VERSION


def records_in(schema: pa.Schema) -> list[Record]:
    return [*map(Record.load, json.loads(stamp_of(schema)["origin"]))]


def own_columns(schema: pa.Schema) -> pa.Schema:
    """A part's schema without its last two columns, which come from its records."""
    return pa.schema([*schema][: -2 if is_current_format(schema) else None])
