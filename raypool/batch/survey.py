"""One pass over a table before any work: is it sound, how large is it, and what are its columns?"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raypool.batch.settings import Settings, beyond_text, plain_name
from raypool.batch.suffixes import IMAGE_SUFFIXES
from raypool.batch.tables import Table
from raypool.batch.tally import Skipped
from raypool.batch.text_files import Broken, names_of
from raypool.errors import JobError, suggestion
from raypool.media.sources import is_bare_base64
from raypool.storage.formats import ANSWERS, EMBEDDINGS, PAGE, RESPONSE, VECTORS

_SAMPLE_CELLS = 32
_IMAGE_WORD = r"(^|_)(image|img|photo|picture|screenshot)s?"
_IMAGE_NAME = re.compile(rf"{_IMAGE_WORD}_?\d*$")
_ORIGIN_NAME = re.compile(r"url|uri|path|file(_?name|_?path)?")
_SOURCE_NAME = re.compile(r"(^|_)(url|uri|path|file(_?name|path)?)s?_?\d*$")
_IMAGE_CELL = re.compile(
    rf"data:image/|[^\n]*\.({IMAGE_SUFFIXES.replace(' ', '|')})([?#]\S*|['\"]\s*[]}}])?$", re.I
)
_NUMBER_OR_FLAG = re.compile(r"[-+.\d]*|true|false|yes|no|none", re.I)
_JSON_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


@dataclass
class Survey:
    """What one pass over a table found: its version, its row count, and what its columns hold."""

    stamp: str = ""
    nbytes: int = 0
    rows: int = 0
    types: dict[str, set[pa.DataType]] = field(default_factory=lambda: defaultdict(set))
    samples: dict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))
    """For the first cells of each column that hold anything: whether they look like images."""

    def sample(self, name: str, cell: Any) -> bool:
        """Returns whether the column needs more."""
        if len(sample := self.samples[name]) < _SAMPLE_CELLS and cell:
            sample.append(_looks_like_image(name, cell))
        return len(sample) < _SAMPLE_CELLS

    @property
    def with_images(self) -> set[str]:
        return {name for name, sample in self.samples.items() if 2 * sum(sample) > len(sample)}


def survey_of(table: Table, settings: Settings, skipped: Skipped) -> Survey:
    with table.reading():
        survey = Survey(table.location.stamp(), table.location.info().size)
        if table.format == "parquet":
            _survey_parquet(table, settings, survey)
            return survey
        for record in table.records(settings, skipped):
            survey.rows += 1
            for name, value in (record.cells if isinstance(record, Broken) else record).items():
                survey.types[name].add(_type_of(value))
                survey.sample(name, value)
    return survey


def _survey_parquet(table: Table, settings: Settings, survey: Survey) -> None:
    with table.parquet() as file:
        schema, survey.rows = file.schema_arrow, file.metadata.num_rows
        for name, column in zip(names_of(schema.names, settings.columns), schema, strict=True):
            survey.types[name].add(column.type)
            if name not in settings.columns.read and not pa.types.is_primitive(column.type):
                batches = file.iter_batches(4 * _SAMPLE_CELLS, columns=[column.name])
                for cell in (cell for batch in batches for cell in batch[0].drop_null()):
                    if not survey.sample(name, cell.as_py()):
                        break


def _type_of(value: Any) -> pa.DataType:
    if value is None:
        return pa.null()
    is_huge = isinstance(value, int) and abs(value) >= 2**53  # which a float would round
    return pa.string() if is_huge else _JSON_TYPES.get(type(value), pa.string())


def _looks_like_image(name: str, cell: Any) -> bool:
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("url") or cell.get("path")
    if isinstance(cell, list):
        return bool(cell) and _looks_like_image(name, cell[0])
    if isinstance(cell, bytes):
        return cell.startswith((b"\x89PNG", b"\xff\xd8\xff")) or bool(_IMAGE_NAME.search(name))
    if not isinstance(cell, str) or _NUMBER_OR_FLAG.fullmatch(cell := cell.strip()):
        return False
    if re.search(rf"{_IMAGE_WORD}(_|\d)", name) and "://" in cell[:8]:
        return True
    return bool(_IMAGE_NAME.search(name) or _IMAGE_CELL.match(cell)) or is_bare_base64(cell)


def check_columns(survey: Survey, settings: Settings, is_new: bool, skipped: Skipped) -> None:
    """A table that the job has begun on has been checked for images that would go unread."""
    columns, names = settings.columns, survey.types.keys() - {""}
    have = f"its columns are {', '.join(sorted(names)) or 'none'}"
    for name in columns.named:
        if plain_name(name) not in names:
            raise JobError(f"no column is called {name!r}{suggestion(name, names) or '; ' + have}")
    chat = names & {*columns.of("messages"), "body"}
    has_images = names & {*columns.of("image")}
    # Going on without some of the images would give fluent answers.
    unread = names - columns.read
    sources = {name for name in unread if _SOURCE_NAME.search(name)}
    likely = unread & survey.with_images | sources
    if has_images or "body" in names:  # then a plain `url` or `path` is a record, or a route
        likely = {name for name in unread & survey.with_images if not _ORIGIN_NAME.fullmatch(name)}
        likely |= {name for name in sources if name.startswith(("image", "img"))}
    if likely and is_new and not columns.image:
        found = sorted(likely)
        reads = " ".join(f"--image-column {name}" for name in (*sorted(has_images), *found))
        keeps = " ".join(f"--keep {name}" for name in found)
        raise JobError(
            f"{' and '.join(map(repr, found))} would not be read. For images, pass {reads}; "
            f"otherwise {keeps}"
        )
    for name in sorted(likely):
        skipped.add("column", "it looks like images, and no --image-column names it", name)
    for name in sorted(columns.unread_clips(names)):
        skipped.add("column", "beside an image, it needs --video-column or --audio-column", name)
    has_prompts = settings.kind != "embeddings" and names & {*columns.of("prompt")}
    if not (chat or has_images or has_prompts or names & columns.clips):
        raise JobError(f"no column holds images, prompts or messages; {have}")
    if settings.kind == "answers" and not (chat or settings.prompt or has_prompts):
        raise JobError("there is nothing to ask of the images; pass --prompt or --prompt-column")


def output_schema(
    settings: Settings, surveys: Sequence[Survey], stored: pa.Schema | None, has_pages: bool
) -> pa.Schema:
    """All the files of a folder have one schema, so the `stored` one holds if there is one."""
    schema = {"answers": ANSWERS, "vectors": VECTORS, "embeddings": EMBEDDINGS}[settings.kind]
    if settings.kind == "answers" and _asks_for_more(settings, surveys):
        schema = schema.append(RESPONSE)
    schema = schema.append(PAGE) if has_pages else schema
    for name in settings.columns.keep:
        types = {type for survey in surveys for type in survey.types[plain_name(name)]}
        if stored is not None:
            fitting = {was := stored.field(name).type}
            fitting |= {pa.large_string()} if was == pa.string() else set()
            if _common_type(types | {was}) not in fitting:
                raise JobError(
                    f"--keep {name}: the output holds it as {was}, and the input now has "
                    f"{_common_type(types)}. Use another --output"
                )
        elif name in schema.names:
            raise JobError(f"--keep {name}: the output already has a column of that name")
        else:  # text can take whatever later files have in a column that is still empty
            schema = schema.append(pa.field(name, _common_type(types - {pa.null()})))
    return schema if stored is None else stored


def _asks_for_more(settings: Settings, surveys: Sequence[Survey]) -> bool:
    has_bodies = any("body" in survey.types for survey in surveys)
    return has_bodies or settings.output_format == "openai" or beyond_text(settings.params)


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    each = [pa.schema({"cell": type}) for type in sorted(types, key=str) or [pa.string()]]
    try:
        return pa.unify_schemas(each, promote_options="permissive").types[0]
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.string()
