"""Turns one part of the input into one output file, through a `Pool`."""

import asyncio
import json
import pickle
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from raypool.batch.contents import has_document
from raypool.batch.images import hash_of, hash_of_file, read_files
from raypool.batch.inputs import ImageFile
from raypool.batch.output import Output
from raypool.batch.parts import Part, Row
from raypool.batch.rows import Request, as_text, id_of, request_of
from raypool.batch.settings import Settings, beyond_text, plain_name
from raypool.batch.tally import FAILED, Tally, outcome_of
from raypool.batch.text_files import Broken, Record
from raypool.errors import (
    TOWER_IS_TRAINED,
    BadRequestError,
    DeadlineError,
    UnavailableError,
    UnsupportedError,
    as_raypool_error,
    error_body,
)
from raypool.media.decode import key_of
from raypool.pool import Pool
from raypool.protocol.media import Modality
from raypool.protocol.pool import ResolvedModel
from raypool.results import Source
from raypool.runtime.calls import gather_or_cancel
from raypool.runtime.garbage import collect_garbage_less
from raypool.storage.files import Location, adopt_credentials
from raypool.storage.formats import rows_cell, stamp_of

Cells = dict[str, Any]


@dataclass(frozen=True)
class Done:
    """A part whose file is written."""

    name: str
    whole: Tally
    """Of its rows that are in the input."""
    run: Tally
    """Of those that were done now."""


@dataclass
class _Result:
    """Of one record. Embeddings have an output row for each of its images."""

    rows: list[Cells]
    hash: str
    outcome: str
    is_new: bool = False


@dataclass(frozen=True)
class Work:
    """Everything that a job's workers need to know, apart from the parts themselves."""

    settings: Settings
    resolved: ResolvedModel
    fingerprint: str
    """The output's. A folder of embeddings keeps the one that it began with."""
    provenance: str | None
    """For embeddings: what each file records of the encoder."""
    schema: pa.Schema
    output: Output
    rows_in_flight: int
    """Per part."""
    environment: dict[str, str]


class Worker:
    """Ray Data calls it from several threads, so one part encodes while another generates."""

    def __init__(self, work: Work, pool: Pool | None = None) -> None:
        collect_garbage_less()
        adopt_credentials(work.environment)
        self._work, self._settings = work, work.settings
        self._pool = pool or Pool.attach(work.resolved.config.name)

    def __call__(self, block: pa.Table) -> pa.Table:
        parts = (pickle.loads(cell.as_buffer()) for cell in block["part"])
        return pa.table({"done": [pickle.dumps(self.run(part)) for part in parts]})

    def run(self, part: Part) -> Done:
        work, earlier = self._work, self._earlier(part)
        sources: list[Source] = []
        room = asyncio.Semaphore(work.rows_in_flight)

        async def one(index: int, row: Row) -> _Result:
            file = part.origin.files[index] if part.origin.files else None
            hash = part.origin.hashes[index] if file else _hash_of_cells(row.record)
            if was := earlier.get(index):
                is_same = row.is_same or (not part.origin.files and was.hash == hash)
                is_retried = self._settings.retry_errors and was.outcome == FAILED
                if row.record is None:
                    return replace(was, hash=hash)
                if is_same and not is_retried:  # a default id follows its table's name
                    id = id_of(_cells_of(row.record), self._settings.columns, row.default_id)
                    return _Result([cells | {"id": id} for cells in was.rows], hash, was.outcome)
            async with room:
                rows, files = await self._row(row, part.folder, sources)
            if file and file.page:
                hash = await asyncio.to_thread(
                    _hash_of_document, file._replace(page=0), part.folder
                )
                rows = [cells | {"page": file.page if file.page > 0 else None} for cells in rows]
            elif file:
                hash = await asyncio.to_thread(hash_of, files[0]) if files else ""
            outcome = outcome_of(rows[0]["error"], rows[0].get("finish_reason"))
            return _Result(rows, hash, outcome, is_new=True)

        async def each() -> list[_Result]:
            return await gather_or_cancel(one(*pair) for pair in enumerate(part.rows))

        results = asyncio.run(each())
        self._write(part, results)
        present = (r for r, row in zip(results, part.rows, strict=True) if row.record is not None)
        run = Tally.of(result.outcome for result in results if result.is_new)
        run += Tally(images=len(sources), hits=len(sources) - sources.count("miss"))
        return Done(part.name, Tally.of(result.outcome for result in present), run)

    def _write(self, part: Part, results: list[_Result]) -> None:
        work, rows = self._work, [row for result in results for row in result.rows]
        columns = [_column([row.get(f.name) for row in rows], f.type) for f in work.schema]
        table = pa.Table.from_arrays(columns, schema=work.schema)
        outcomes = "".join(result.outcome for result in results)
        origin = replace(part.origin, hashes=[r.hash for r in results], outcomes=outcomes)
        stamp = {"format": self._settings.kind, "fingerprint": work.fingerprint}
        if work.provenance:
            stamp["encoder"] = work.provenance
        work.output.write(part.name, table, origin, **stamp)

    def _earlier(self, part: Part) -> dict[int, _Result]:
        """What the part's file holds, by the place of its record."""
        if not part.has_file:
            return {}
        table, results = self._work.output.read(part.name), list[_Result]()
        hashes = iter(json.loads(stamp_of(table.schema).get("origin", "{}")).get("hashes", ()))
        for number in range(len(table)):
            row = {name: table[name][number] for name in self._work.schema.names}
            is_answer = self._settings.kind == "answers"
            if is_answer or not row["index"].as_py():
                finish_reason = row["finish_reason"].as_py() if is_answer else None
                outcome = outcome_of(row["error"].as_py(), finish_reason)
                results.append(_Result([], next(hashes, ""), outcome))
            results[-1].rows.append(row)
        return dict(enumerate(results))

    async def _row(
        self, row: Row, folder: Location, sources: list[Source]
    ) -> tuple[list[Cells], list[bytes]]:
        """Its output rows, and its image files if they could be read."""
        settings, is_embedding = self._settings, self._settings.kind == "embeddings"
        record, files = row.record or {}, []
        cells = _cells_of(record)
        common = {name: cells.get(plain_name(name)) for name in settings.columns.keep}
        common |= {"id": id_of(cells, settings.columns, row.default_id)}
        try:
            if isinstance(record, Broken):
                raise BadRequestError(record.cause)
            request = request_of(record, settings.columns, "" if is_embedding else settings.prompt)
            given = [(modality, holder["url"]) for modality, holder in request.holders]
            files = await read_files(given, folder, self._work.resolved.config.media, settings.dpi)
            handle = self._embed if is_embedding else self._answer
            results = await self._retry(lambda: handle(request, files, sources))
        except (UnavailableError, DeadlineError):
            raise  # no fault of the row's
        except Exception as error:
            failure = as_raypool_error(error)
            results = [{"error": str(failure), "response": json.dumps(error_body(failure))}]
        return [{"error": None} | result | common for result in results], files

    async def _retry(self, attempt: Callable[[], Awaitable[list[Cells]]]) -> list[Cells]:
        """The pool itself waits and retries. If it gives up, so does the job, after a few tries."""
        for _ in range(self._work.resolved.config.recovery.max_tries - 1):
            with suppress(UnavailableError, DeadlineError):
                return await attempt()
        return await attempt()

    async def _answer(
        self, request: Request, files: list[bytes], sources: list[Source]
    ) -> list[Cells]:
        for (_, holder), file in zip(request.holders, files, strict=True):
            holder["url"] = file
        own = {**request.params}
        if not self._work.resolved.config.engine.args.get("enable_lora"):
            own.pop("model", None)  # the job's config names the only one
        params = self._settings.params | own
        if params.get("n") in (None, 1):  # vLLM gives no more than one greedy answer
            params = {"temperature": 0} | params
        is_whole = "response" in {*self._work.schema.names} - {*self._settings.columns.keep}
        if beyond_text(request.params) and not is_whole:
            raise BadRequestError(
                "the row asks for more than this output holds; use a new --output"
            )
        answer = await self._pool.chat_async(request.messages, **params)
        sources += answer.trace.sources
        choice = answer.choices[0]
        calls = [call.model_dump() for call in choice.message.tool_calls or ()]
        whole = json.dumps({"content": choice.message.content, "tool_calls": calls})
        return [
            {
                "text": whole if calls else choice.message.content or "",
                "finish_reason": choice.finish_reason,
                "prompt_tokens": answer.usage.prompt_tokens,
                "completion_tokens": answer.usage.completion_tokens,
                "response": answer.model_dump_json(exclude={"trace"}) if is_whole else None,
            }
        ]

    async def _embed(
        self, request: Request, files: list[bytes], sources: list[Source]
    ) -> list[Cells]:
        if has_document(request.messages):
            cause = "give the file as --input, or name its pages in an image column, as FILE#page=1"
            raise BadRequestError(f"the row's messages hold a document; {cause}")
        if not files:
            raise BadRequestError("the row has no image")
        kinds = [modality for modality, _ in request.holders]
        found: dict[Modality, Iterator[Any]] = {}
        for modality in dict.fromkeys(kinds):
            own = [file for file, kind in zip(files, kinds, strict=True) if kind == modality]
            encoded = await self._pool.encode_async(own, modality=modality, return_rows=True)
            found[modality] = iter(encoded)
        images = [next(found[kind]) for kind in kinds]
        if any(image.tower for image in images):
            raise UnsupportedError(TOWER_IS_TRAINED)
        sources += [image.source for image in images]
        # The pool's key may be another, as it depends on what the pool has preloaded.
        keys = [
            key_of(self._work.resolved.fingerprint_for(kind, self._work.fingerprint), file, kind)
            for file, kind in zip(files, kinds, strict=True)
        ]
        return [
            {"index": index, "key": keys[index], "layout": asdict(image.layout)}
            | {"rows": rows_cell(image.rows.float().numpy())}
            for index, image in enumerate(images)
        ]


def _cells_of(record: Record) -> Cells:
    return record.cells if isinstance(record, Broken) else record


@lru_cache(256)
def _hash_of_document(file: ImageFile, folder: Location) -> str:
    """Once for all its pages."""
    return hash_of_file(file.within(folder))


def _hash_of_cells(record: Record | None) -> str:
    def plain(cell: Any) -> str:
        return hash_of(cell) if isinstance(cell, bytes) else repr(cell)

    return hash_of(json.dumps(record, default=plain).encode())


def _column(values: list[Any], type: pa.DataType) -> pa.Array:
    if type in (pa.string(), pa.large_string()):
        values = [value if isinstance(value, pa.Scalar) else as_text(value) for value in values]
    return pa.array(values, type)
