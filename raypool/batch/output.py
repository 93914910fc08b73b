"""A job's output folder: a manifest that says which job it is, and the parts that are done.

Parquet's footer is written last, so a part that has one is whole. The footer also says what the
part's rows were made from, so the folder is the only record of a job's progress.
"""

import json
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from raypool.batch.inputs import ImageFile
from raypool.batch.tally import FAILED
from raypool.errors import JobError
from raypool.storage.files import Location, retried
from raypool.storage.formats import READABLE, VERSION, modalities_of, stamp_of, with_stamp

MANIFEST = "_job.json"  # Parquet readers skip a name that begins with an underscore
FINGERPRINT = "encoder fingerprint"
MIGRATED = "parts of format 1"
_PART = re.compile(r"part-(\d{5,})-(\d{6,})\.parquet")


def part_name(source: int, number: int) -> str:
    return f"part-{source:05}-{number:06}.parquet"


def part_numbers(name: str) -> tuple[int, int]:
    source, number = map(int, _PART.findall(name)[0])
    return source, number


@dataclass(frozen=True)
class Origin:
    """What one part's rows were made from: a stretch of a table, or else image files."""

    table: str | None = None
    version: str | None = None
    rows_per_file: int | None = None
    files: list[ImageFile] = field(default_factory=list)
    hashes: list[str] = field(default_factory=list)
    """Of each row's cells, or of its image file."""
    outcomes: str = ""

    @classmethod
    def load(cls, fields: Mapping[str, Any]) -> "Origin":
        return cls(**{**fields, "files": [ImageFile(*file) for file in fields["files"]]})


class Output:
    """A job's output folder, which holds the manifest and a Parquet file for each finished part."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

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

    def check(self, manifest: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        for name, value in (
            json.loads(json.dumps(identity, default=str)).items() if manifest else ()
        ):
            if (was := manifest.get(name)) != value:
                cause = f"the {name} changed ({was}, now {value})"
                if name == FINGERPRINT:
                    cause = "the model's weights, or encoder.options, changed"
                raise JobError(
                    f"{self.folder} was made with other settings: {cause}. "
                    "Use another --output, or delete this one"
                )

    def claim(self, manifest: Mapping[str, Any]) -> None:
        text = json.dumps({**manifest, "format version": VERSION}, indent=2, default=str)
        if json.loads(text) != self.manifest():
            (self.folder / MANIFEST).write(lambda: [text.encode()])

    def names(self) -> list[str]:
        return [e.base_name for e in self.folder.entries() if _PART.fullmatch(e.base_name)]

    def origins(self, names: Collection[str], migrated: Mapping[str, Any]) -> dict[str, Origin]:
        """Of those parts that are whole. The manifest has them for parts of format 1."""

        def origin(name: str) -> Origin | None:
            if (schema := self.schema(name)) is None:
                return None
            own = stamp_of(schema).get("origin")
            found = Origin.load(json.loads(own) if own else migrated.get(name, {"files": []}))
            # A table may have any number of rows, and a worker reads the hashes of its own.
            return replace(found, hashes=[]) if found.table else found

        with ThreadPoolExecutor(16) as threads:
            pairs = zip(names, threads.map(origin, names), strict=True)
            return {name: found for name, found in pairs if found}

    def schema(self, name: str) -> pa.Schema | None:
        """`None` if the part was cut short."""
        part = self.folder / name
        try:
            return retried(lambda: pq.read_schema(part.path, filesystem=part.system))
        except pa.ArrowInvalid:
            return None

    def read(self, name: str, columns: list[str] | None = None) -> pa.Table:
        part = self.folder / name
        return retried(lambda: pq.ParquetFile(part.path, filesystem=part.system).read(columns))

    def write(self, name: str, table: pa.Table, origin: Origin, **stamp: object) -> None:
        stamp |= {"rows": len(origin.outcomes), "errors": origin.outcomes.count(FAILED)}
        stamp |= {"format_version": VERSION, "origin": json.dumps(asdict(origin))}
        if stamp["format"] == "embeddings":
            stamp["modalities"] = modalities_of(table)
        sink, metadata = pa.BufferOutputStream(), with_stamp(table.schema, **stamp).metadata
        pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
        written = sink.getvalue()
        (self.folder / name).write(lambda: [written])
