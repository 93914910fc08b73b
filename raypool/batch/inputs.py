"""Finds a job's input files, and reads each as a stream of records."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from raypool.batch.settings import Columns, Settings
from raypool.batch.text_files import Record, names_of, read_csv, read_json_lines
from raypool.errors import JobError
from raypool.storage.files import Location

Format: TypeAlias = Literal["parquet", "jsonl", "csv", "images"]

_SUFFIXES: dict[Format, str] = {
    "parquet": "parquet pq",
    "jsonl": "jsonl ndjson",
    "csv": "csv tsv",
    "images": "jpg jpeg jpe jfif png webp gif avif heic heif tif tiff bmp jp2 ppm pgm safetensors",
}
_FORMATS = {f".{end}": format for format, ends in _SUFFIXES.items() for end in ends.split()}


@dataclass(frozen=True)
class Input:
    """One table, or one folder of images."""

    location: Location
    name: str
    format: Format
    output: Location
    """Not input, even where it lies inside the folder."""

    @property
    def folder(self) -> Location:
        """Where relative image paths begin."""
        return self.location.parent

    def images(self) -> Iterator[tuple[str, Location, int]]:
        """Each one's relative path, location and size."""
        if (info := self.location.info()).type == fs.FileType.File:
            yield self.name, self.location, info.size
            return
        for file, size in _files(self.location, self.output):
            if _format_of(file) == "images":
                yield _relative(file, self.location), file, size

    def records(self, columns: Columns) -> Iterator[Record]:
        with self.reading():
            match self.format:
                case "images":
                    id, image = columns.of("id")[0], columns.of("image")[0]
                    yield from ({id: name, image: file} for name, file, _ in self.images())
                case "parquet":
                    yield from self._parquet_records(columns)
                case "jsonl":
                    yield from read_json_lines(self.location, columns)
                case "csv":
                    yield from read_csv(self.location, columns)

    def parquet(self) -> pq.ParquetFile:
        # With a buffer, a row group is read a page at a time, however large it is.
        system, path = self.location.system, self.location.path
        return pq.ParquetFile(path, filesystem=system, buffer_size=1 << 20, pre_buffer=False)

    def _parquet_records(self, columns: Columns) -> Iterator[Record]:
        with self.parquet() as file:
            headers = file.schema_arrow.names
            pairs = zip(names_of(headers, columns), headers, strict=True)
            wanted = {name: header for name, header in pairs if name in columns.read}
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


def find_inputs(settings: Settings) -> tuple[list[Input], Counter[str]]:
    """Also how many of a folder's other files there are, by suffix."""
    root, output = Location.of(settings.input), Location.of(settings.output)
    kind = root.info().type
    if kind == fs.FileType.NotFound:
        raise JobError(f"{root} does not exist")
    if kind == fs.FileType.File:
        return [Input(root, root.name, _format_of(root) or _sniff(root), output)], Counter()
    tables, has_images, suffixes = [], False, Counter[str]()
    for file, _ in _files(root, output):
        suffixes[_suffix(file)] += 1
        has_images |= (format := _format_of(file)) == "images"
        if format not in (None, "images") and not file.name.startswith("_"):
            tables.append(Input(file, _relative(file, root), format, output))
    # A table among images is the input, unless the command line says all that there is to say.
    wants_images = settings.prompt or settings.kind == "embeddings"
    if has_images and (not tables or (wants_images and not settings.columns.named)):
        others = {end: n for end, n in suffixes.items() if _FORMATS.get(end) != "images"}
        return [Input(root, root.name, "images", output)], Counter(others)
    if not tables:
        raise JobError(f"{root} holds no Parquet, JSON Lines, CSV or image file")
    # The images beside tables are presumably those that they name.
    return tables, Counter({end: n for end, n in suffixes.items() if end not in _FORMATS})


def _files(root: Location, output: Location) -> Iterator[tuple[Location, int]]:
    return root.walk(skip=lambda f: f == output or f.name.startswith((".", "__MACOSX")))


def _relative(file: Location, root: Location) -> str:
    return file.path.removeprefix(root.path).lstrip("/")


def _suffix(file: Location) -> str:
    return PurePosixPath(file.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def _format_of(file: Location) -> Format | None:
    return _FORMATS.get(_suffix(file))


def _sniff(file: Location) -> Format:
    with file.system.open_input_stream(file.path) as stream:
        start = stream.read(64)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise JobError(f"{file} is a workbook or an archive; save it as CSV, or unpack it")
    if start.startswith(b"PAR1"):
        return "parquet"
    is_json = start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"["))
    return "jsonl" if is_json else "csv"
