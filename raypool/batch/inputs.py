"""Finds a job's input: tables, or else images, documents and clips."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import PurePosixPath

from fsspec.utils import glob_translate
from pyarrow import fs

from raypool.batch.settings import Settings, portable
from raypool.batch.suffixes import IMAGES, OTHER_KINDS, suffix_of
from raypool.batch.tables import Format, Table
from raypool.batch.tally import Skipped
from raypool.errors import JobError
from raypool.storage.files import Entry, Location

_TABLES: dict[str, Format] = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "csv"}
_TABLES |= {".jsonl": "jsonl", ".ndjson": "jsonl"}
_WILDCARD = re.compile(r"[*?[]")
_COMPRESSION = re.compile(r"\.(gz|zst)$", re.IGNORECASE)
_COMPRESSED_MEDIA = "a compressed image, document or clip; unpack it"


@dataclass(frozen=True)
class Inputs:
    """The files that a job reads: either tables, or media files."""

    folder: Location
    tables: list[Table]
    files: list[str]
    """The paths of the media files in the folder."""

    @property
    def has_other_kinds(self) -> bool:
        return any(suffix_of(name) in OTHER_KINDS for name in self.files)


def find_inputs(settings: Settings, skipped: Skipped, first_folder: str | None = None) -> Inputs:
    """Input within the folder that the job began with keeps the names that it had there."""
    inputs = _find_inputs(settings, skipped)
    if first_folder is None or not (here := portable(inputs.folder)).startswith(f"{first_folder}/"):
        return inputs
    inner = here.removeprefix(f"{first_folder}/")
    return Inputs(
        replace(inputs.folder, path=inputs.folder.path.removesuffix(f"/{inner}")),
        [replace(table, name=f"{inner}/{table.name}") for table in inputs.tables],
        [f"{inner}/{name}" for name in inputs.files],
    )


def _find_inputs(settings: Settings, skipped: Skipped) -> Inputs:
    given = Location.of(settings.input)
    if (info := given.info()).type == fs.FileType.File:
        if suffix_of(given.name) in IMAGES | OTHER_KINDS:
            return Inputs(given.parent, [], [given.name])
        table = Table(given, given.name, _format_of(given.name) or _sniff(given))
        return Inputs(given.parent, [table], [])
    folder, pattern = (given, None) if info.type == fs.FileType.Directory else _split_glob(given)
    tables, files = [], []
    for name, entry in _files(folder, pattern, settings, skipped):
        if suffix_of(name) in IMAGES | OTHER_KINDS:
            files.append(name)
        elif _is_compressed_media(name):
            skipped.add("file", _COMPRESSED_MEDIA, name)
        elif not (format := _format_of(name)):
            skipped.add("file", f"not an image or a table ({suffix_of(name) or 'no suffix'})", name)
        elif entry.location.name.startswith("_"):
            skipped.add("file", "a table whose name begins with _", name)
        else:
            tables.append(Table(entry.location, name, format))
    # A folder of photos often has a few clips, and a dataset its paper.
    images = [file for file in files if suffix_of(file) in IMAGES]
    if settings.all_kinds or not (images or tables):
        images = files
    for file in sorted({*files} - {*images}):
        skipped.add("file", "a document or a clip among others; --all-kinds reads it", file)
    # A table among images is the input, unless the command line says all that there is to say.
    wants_images = settings.prompt or settings.kind != "answers"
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
            + "".join(f"\n{line}" for line in skipped.describe())
        )
    for image in images:
        skipped.add("file", "an image among tables, read only if a row names it", image)
    return Inputs(folder, tables, [])


def _format_of(name: str) -> Format | None:
    return _TABLES.get(suffix_of(_COMPRESSION.sub("", name)))


def _is_compressed_media(name: str) -> bool:
    return suffix_of(_COMPRESSION.sub("", name)) in IMAGES | OTHER_KINDS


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
    if _is_compressed_media(file.name):
        raise JobError(f"{file} is {_COMPRESSED_MEDIA}")
    with file.system.open_input_stream(file.path) as stream:
        start = stream.read(64)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise JobError(f"{file} is a workbook or an archive; save it as CSV, or unpack it")
    if start.startswith(b"PAR1"):
        return "parquet"
    is_json = start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"["))
    return "jsonl" if is_json else "csv"
