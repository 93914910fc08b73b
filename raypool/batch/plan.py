"""One pass over the input before any work: is it sound, how large is it, and which input is it?

The same input always gives the same parts, and a part is one output file. So a job needs no
record of its progress other than its output.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from blake3 import blake3

from raypool.batch.inputs import Input, find_inputs
from raypool.batch.settings import Columns, Settings, plain_name
from raypool.batch.text_files import Broken, names_of
from raypool.core.keys import fingerprint
from raypool.errors import JobError, suggestion
from raypool.storage.formats import ANSWERS, EMBEDDINGS

_PARTS, _MIN_PART_ROWS = 256, 8
_MAX_PART_ROWS = {"answers": 1024, "embeddings": 16}  # an image's rows can be 100 MB
_MAX_PART_BYTES = 64 << 20
_HASHED_BYTES = 128 << 20
_LOOKS_LIKE_IMAGES = re.compile(
    r"(^|_)(image|img|photo|picture|screenshot|url|uri|path|file(_?name|path)?)s?_?\d*$"
)
_JSON_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


@dataclass(frozen=True)
class Plan:
    inputs: list[tuple[Input, int]]
    """With how many rows each has."""
    rows_per_part: int
    schema: pa.Schema
    digest: str
    """Of the input. It leaves out the folder and the times, which a copy changes."""
    skipped: Counter[str]
    """The files of a folder that are not input, by suffix."""

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.inputs)

    def parts(self, index: int) -> Iterator[str]:
        """The output files of one input."""
        count = -(-self.inputs[index][1] // self.rows_per_part)
        return (f"part-{index:05}-{number:06}.parquet" for number in range(count))


@dataclass
class _Survey:
    rows: int = 0
    nbytes: int = 0
    digest: str = ""
    types: dict[str, set[pa.DataType]] = field(default_factory=lambda: defaultdict(set))


def make_plan(settings: Settings) -> Plan:
    try:
        inputs, skipped = find_inputs(settings)
        surveys = [_survey(input, settings) for input in inputs]
    except OSError as error:
        raise JobError(f"cannot read the input: {error}") from None
    if not (rows := sum(survey.rows for survey in surveys)):
        raise JobError(f"{settings.input} has no rows")
    row_bytes = max(1, sum(survey.nbytes for survey in surveys) // rows)
    limit = min(_MAX_PART_ROWS[settings.kind], max(1, _MAX_PART_BYTES // row_bytes))
    pairs = [*zip(inputs, surveys, strict=True)]
    return Plan(
        [(input, survey.rows) for input, survey in pairs],
        settings.rows_per_file or min(limit, max(_MIN_PART_ROWS, rows // _PARTS)),
        _schema(settings, surveys),
        fingerprint({"" if i.format == "images" else i.name: s.digest for i, s in pairs}),
        skipped,
    )


def _survey(input: Input, settings: Settings) -> _Survey:
    survey, columns = _Survey(), settings.columns
    with input.reading():
        if input.format == "images":
            hasher = blake3()
            for name, _, size in input.images():
                hasher.update(json.dumps([name, size]).encode())
                survey.rows += 1
            survey.digest, survey.types["image"] = hasher.hexdigest(), set()
        else:
            survey.nbytes, survey.digest = _hash(input)
            _survey_table(input, columns, survey)
        if survey.rows:
            _check_columns(survey.types.keys(), settings)
    return survey


def _survey_table(input: Input, columns: Columns, survey: _Survey) -> None:
    if input.format == "parquet":
        with input.parquet() as file:
            schema, survey.rows = file.schema_arrow, file.metadata.num_rows
        for name, type in zip(names_of(schema.names, columns), schema.types, strict=True):
            survey.types[name].add(type)
        return
    for record in input.records(columns):
        survey.rows += 1
        for name, value in (record.cells if isinstance(record, Broken) else record).items():
            survey.types[name].add(_type_of(value))


def _type_of(value: Any) -> pa.DataType:
    if value is None:
        return pa.null()
    is_huge = isinstance(value, int) and abs(value) >= 2**53  # which a float would round
    return pa.string() if is_huge else _JSON_TYPES.get(type(value), pa.string())


def _hash(input: Input) -> tuple[int, str]:
    """A large file by its size and its two ends, which for Parquet hold all its statistics."""
    with input.location.system.open_input_file(input.location.path) as file:
        size, hasher, step = file.size(), blake3(), 1 << 20
        for start in range(0, size, step):
            if min(start, size - start) <= _HASHED_BYTES:
                hasher.update(file.read_at(min(step, size - start), start))
    return size, f"{size}:{hasher.hexdigest()}"


def _check_columns(found: Iterable[str], settings: Settings) -> None:
    columns, names = settings.columns, set(found) - {""}
    have = f"its columns are {', '.join(sorted(names)) or 'none'}"
    for name in columns.named:
        if plain_name(name) not in names:
            raise JobError(f"no column is called {name!r}{suggestion(name, names) or '; ' + have}")
    chat = names & {*columns.of("messages"), "body"}
    has_images = names & {*columns.of("image")}
    # Going on without some of the images would give fluent answers. In OpenAI's format, `url` is a
    # route, and beside an image column it is likely a record of where that came from.
    likely = sorted(filter(_LOOKS_LIKE_IMAGES.search, names - columns.read))
    if has_images or "body" in names:
        likely = [name for name in likely if name.startswith(("image", "img"))]
    if likely and not columns.image:
        raise JobError(
            f"the column {likely[0]!r} would not be read. If it holds images, pass --image-column "
            f"{likely[0]} (and again for each other one); if not, --keep {likely[0]}"
        )
    has_prompts = settings.kind == "answers" and names & {*columns.of("prompt")}
    if not (chat or has_images or has_prompts):
        raise JobError(f"no column holds images, prompts or messages; {have}")
    asks = chat or settings.prompt or names & {*columns.of("prompt")}
    if settings.kind == "answers" and not asks:
        raise JobError("there is nothing to ask of the images; pass --prompt or --prompt-column")


def _schema(settings: Settings, surveys: list[_Survey]) -> pa.Schema:
    schema = ANSWERS if settings.kind == "answers" else EMBEDDINGS
    for name in settings.columns.keep:
        if name in schema.names:
            raise JobError(f"--keep {name}: the output already has a column of that name")
        types = {type for survey in surveys for type in survey.types[plain_name(name)]}
        try:
            each = [pa.schema({name: type}) for type in sorted(types, key=str)]
            (kept,) = pa.unify_schemas(each, promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            kept = pa.field(name, pa.string())
        schema = schema.append(kept)
    return schema
