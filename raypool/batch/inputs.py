"""Finds a job's input: tables, or else images, documents and clips."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from fsspec.utils import glob_translate
from pyarrow import fs

from raypool.batch.settings import Settings
from raypool.batch.suffixes import IMAGES, OTHER_KINDS, suffix_of
from raypool.batch.tables import Format, Table
from raypool.batch.tally import Skipped
from raypool.errors import JobError
from raypool.storage.files import Entry, Location

_TABLES: dict[str, Format] = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "csv"}
_TABLES |= {".jsonl": "jsonl", ".ndjson": "jsonl"}
_WILDCARD = re.compile(r"[*?[]")


UNCOUNTED = -1
"""The page of a document that did not open."""


class ImageFile(NamedTuple):
    """An image, a clip, or one page of a document."""

    name: str
    """Its path in the input's folder."""
    size: int
    mtime_ns: int
    page: int = 0
    """From 1, if it is one."""

    @property
    def id(self) -> str:
        return f"{self.name}#page={self.page}" if self.page > 0 else self.name

    @property
    def place(self) -> tuple[str, int]:
        """The row of a whole file becomes that of its first page, once it has pages."""
        return self.name, max(self.page, 1)

    def within(self, folder: Location) -> Location:
        """Joined as text, since a key in a bucket may hold what a path would lose."""
        return Location(folder.scheme, f"{folder.path}/{self.name}")


@dataclass(frozen=True)
class Inputs:
    """The files that a job reads: either tables, or media files."""

    folder: Location
    tables: list[Table]
    images: list[ImageFile]
    is_one_file: bool = False

    @property
    def has_other_kinds(self) -> bool:
        return any(suffix_of(file.name) in OTHER_KINDS for file in self.images)


def find_inputs(settings: Settings, skipped: Skipped) -> Inputs:
    given = Location.of(settings.input)
    if (info := given.info()).type == fs.FileType.File:
        if (suffix := suffix_of(given.name)) in IMAGES | OTHER_KINDS:
            return Inputs(given.parent, [], [ImageFile(given.name, info.size, info.mtime_ns)], True)
        table = Table(given, given.name, _TABLES.get(suffix) or _sniff(given))
        return Inputs(given.parent, [table], [], True)
    folder, pattern = (given, None) if info.type == fs.FileType.Directory else _split_glob(given)
    tables, files = [], []
    for name, entry in _files(folder, pattern, settings, skipped):
        if (suffix := suffix_of(name)) in IMAGES | OTHER_KINDS:
            files.append(ImageFile(name, entry.size, entry.mtime_ns))
        elif suffix not in _TABLES:
            skipped.add("file", f"not an image or a table ({suffix or 'no suffix'})", name)
        elif entry.location.name.startswith("_"):
            skipped.add("file", "a table whose name begins with _", name)
        else:
            tables.append(Table(entry.location, name, _TABLES[suffix]))
    # A folder of photos often has a few clips, and a dataset its paper.
    images = [file for file in files if suffix_of(file.name) in IMAGES]
    if settings.all_kinds or not (images or tables):
        images = files
    for file in sorted({*files} - {*images}):
        skipped.add("file", "a document or a clip among others; --all-kinds reads it", file.name)
    # A table among images is the input, unless the command line says all that there is to say.
    wants_images = settings.prompt or settings.kind == "embeddings"
    if images and (not tables or (wants_images and not settings.columns.named)):
        for table in tables:
            skipped.add("file", "a table among images; name it as --input to read it", table.name)
        return Inputs(folder, [], images)
    if not tables:
        if not folder.entries() and folder.info().type == fs.FileType.NotFound:
            raise JobError(f"{folder} does not exist")
        verb = "matches" if pattern else "holds"
        raise JobError(
            f"{given} {verb} no Parquet, JSON Lines, CSV, image, PDF, video or audio file"
        )
    for image in images:
        skipped.add("file", "an image among tables, read only if a row names it", image.name)
    return Inputs(folder, tables, [])


def _split_glob(given: Location) -> tuple[Location, str | None]:
    """The folder before the first wildcard, and the rest. A bucket's folder may have no marker."""
    folder = given
    while _WILDCARD.search(folder.path) and folder.info().type != fs.FileType.Directory:
        folder = folder.parent
    if not folder.scheme and folder.info().type != fs.FileType.Directory:
        raise JobError(f"{folder} does not exist")
    return folder, _relative(given, folder) or None


def _files(
    folder: Location, pattern: str | None, settings: Settings, skipped: Skipped
) -> Iterator[tuple[str, Entry]]:
    """A pattern takes the files that it matches, and all that is in the folders that it matches."""
    try:
        matches = re.compile(glob_translate(pattern or "**")).match
    except ValueError as error:
        raise JobError(f"--input: {error}") from None
    own = settings.folder, Location.of(settings.output)

    def enters(inner: Location) -> bool:
        may_match = _may_hold(pattern or "**", _relative(inner, folder))
        return may_match and inner not in own and not _is_hidden(inner.name)

    for entry in folder.walk(enters):
        name = _relative(entry.location, folder)
        if any(f"{entry.location}/".startswith(f"{each}/") for each in own if each != folder):
            continue
        is_wanted = any(map(matches, (name, *map(str, PurePosixPath(name).parents[:-1]))))
        if pattern and not is_wanted and not (entry.is_shut and _may_hold(pattern, name)):
            continue
        if reason := "hidden" if any(map(_is_hidden, name.split("/"))) else entry.problem:
            skipped.add("file", reason, name)
        else:
            yield name, entry


def _may_hold(pattern: str, folder: str) -> bool:
    fixed = takewhile(lambda part: part != "**", pattern.split("/"))
    return all(map(fnmatchcase, folder.split("/"), fixed))


def _is_hidden(name: str) -> bool:
    """The last is where Spark keeps what it has not finished writing."""
    return name.startswith((".", "__MACOSX")) or name == "_temporary"


def _relative(file: Location, folder: Location) -> str:
    return file.path.removeprefix(folder.path).removeprefix("/")


def _sniff(file: Location) -> Format:
    with file.system.open_input_stream(file.path) as stream:
        start = stream.read(64)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise JobError(f"{file} is a workbook or an archive; save it as CSV, or unpack it")
    if start.startswith(b"PAR1"):
        return "parquet"
    is_json = start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"["))
    return "jsonl" if is_json else "csv"
