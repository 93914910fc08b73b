"""Turns one part of the input into one output file, through a `Pool`."""

import asyncio
import json
import os
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from raypool.batch.images import read_images
from raypool.batch.output import Output, Tally
from raypool.batch.rows import Request, as_text, id_of, request_of
from raypool.batch.settings import Settings, plain_name
from raypool.batch.text_files import Broken, Record
from raypool.errors import BadRequestError, DeadlineError, UnavailableError, describe
from raypool.pool import Pool
from raypool.rpc.actor import collect_garbage_less, gather_or_cancel
from raypool.storage.files import Location
from raypool.storage.formats import rows_cell
from raypool.types import Resolved, Source

Cells = dict[str, Any]


@dataclass(frozen=True)
class Part:
    name: str
    records: list[tuple[str, Record]]
    """Each with the id that it has by default."""
    folder: Location
    is_retry: bool
    """Its file exists, and only the rows that failed are to be done again."""


@dataclass(frozen=True)
class Work:
    settings: Settings
    resolved: Resolved
    schema: pa.Schema
    output: Output
    rows_in_flight: int
    """Per part."""
    environment: dict[str, str]


class Worker:
    """Ray Data calls it from several threads, so one part encodes while another generates."""

    def __init__(self, work: Work, pool: Pool | None = None) -> None:
        collect_garbage_less()
        os.environ.update(work.environment)
        self._work, self._settings = work, work.settings
        self._pool = pool or Pool.attach(work.resolved.config.name)

    def __call__(self, block: pa.Table) -> pa.Table:
        parts = (pickle.loads(cell.as_buffer()) for cell in block["part"])
        return pa.Table.from_pylist([{"name": p.name, **asdict(self.run(p))} for p in parts])

    def run(self, part: Part) -> Tally:
        work = self._work
        earlier = self._earlier(part)
        sources: list[Source] = []
        room = asyncio.Semaphore(work.rows_in_flight)

        async def one(index: int, default_id: str, record: Record) -> list[Cells]:
            if index in earlier and not earlier[index][0]["error"]:
                return earlier[index]
            async with room:
                return await self._row(default_id, record, part.folder, sources)

        async def each() -> list[list[Cells]]:
            return await gather_or_cancel(one(i, *pair) for i, pair in enumerate(part.records))

        results = asyncio.run(each())
        errors = sum(bool(rows[0]["error"]) for rows in results)
        rows = [row for rows in results for row in rows]
        columns = [
            _column([row.get(field.name) for row in rows], field.type) for field in work.schema
        ]
        stamp = {"format": self._settings.kind, "fingerprint": work.resolved.fingerprint}
        table = pa.Table.from_arrays(columns, schema=work.schema)
        work.output.write(part.name, table, rows=len(results), errors=errors, **stamp)
        return Tally(len(results), errors, len(sources), len(sources) - sources.count("miss"))

    def _earlier(self, part: Part) -> dict[int, list[Cells]]:
        """What the part's file holds for each record. Embeddings have a row for each image."""
        records: list[list[Cells]] = []
        table: Any = self._work.output.read(part.name) if part.is_retry else []
        for number in range(len(table)):
            row = {name: table[name][number] for name in self._work.schema.names}
            if not (self._settings.kind == "embeddings" and row["index"].as_py()):
                records.append([])
            records[-1].append(row | {"error": row["error"].as_py()})
        return dict(enumerate(records))

    async def _row(
        self, default_id: str, record: Record, folder: Location, sources: list[Source]
    ) -> list[Cells]:
        settings, is_embedding = self._settings, self._settings.kind == "embeddings"
        cells = record.cells if isinstance(record, Broken) else record
        common = {name: cells.get(plain_name(name)) for name in settings.columns.keep}
        common |= {"id": id_of(cells, settings.columns, default_id), "error": None}
        try:
            if isinstance(record, Broken):
                raise BadRequestError(record.cause)
            request = request_of(record, settings.columns, "" if is_embedding else settings.prompt)
            urls = [image_url["url"] for image_url in request.image_urls]
            files = await read_images(urls, folder, self._work.resolved.config.media)
            handle = self._embed if is_embedding else self._answer
            results = await self._persist(lambda: handle(request, files, sources))
        except (UnavailableError, DeadlineError):
            raise  # no fault of the row's
        except Exception as error:
            results = [{"error": describe(error)}]
        return [common | result for result in results]

    async def _persist(self, attempt: Callable[[], Awaitable[list[Cells]]]) -> list[Cells]:
        """The pool itself waits and retries. If it gives up, so does the job, after a few tries."""
        for _ in range(self._work.resolved.config.recovery.max_tries - 1):
            with suppress(UnavailableError, DeadlineError):
                return await attempt()
        return await attempt()

    async def _answer(
        self, request: Request, files: list[bytes], sources: list[Source]
    ) -> list[Cells]:
        for image_url, file in zip(request.image_urls, files, strict=True):
            image_url["url"] = file
        params = {"temperature": 0, **self._settings.params, **request.params}
        if params.get("n", 1) != 1:
            raise BadRequestError("n must be 1, as a row has one text; repeat the row instead")
        answer = await self._pool.chat_async(request.messages, **params)
        sources += answer.trace.sources
        (choice,) = answer.choices
        calls = [call.model_dump() for call in choice.message.tool_calls or ()]
        whole = json.dumps({"content": choice.message.content, "tool_calls": calls})
        return [
            {
                "text": whole if calls else choice.message.content or "",
                "finish_reason": choice.finish_reason,
                "prompt_tokens": answer.usage.prompt_tokens,
                "completion_tokens": answer.usage.completion_tokens,
            }
        ]

    async def _embed(self, _: Request, files: list[bytes], sources: list[Source]) -> list[Cells]:
        if not files:
            raise BadRequestError("the row has no image")
        images: list[Any] = await self._pool.encode_async(files, return_rows=True)
        sources += [image.source for image in images]
        return [
            {"index": index, "key": image.key, "layout": asdict(image.layout)}
            | {"rows": rows_cell(image.rows.float().numpy())}
            for index, image in enumerate(images)
        ]


def _column(values: list[Any], type: pa.DataType) -> pa.Array:
    if type in (pa.string(), pa.large_string()):
        values = [value if isinstance(value, pa.Scalar) else as_text(value) for value in values]
    return pa.array(values, type)
