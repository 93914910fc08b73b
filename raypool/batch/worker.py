"""Turns one input row into its output rows, through a `Client`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from raypool.batch.cell_files import CellReader
from raypool.batch.contents import has_document, without_empty_text
from raypool.batch.output import Record
from raypool.batch.rows import Request, request_of
from raypool.batch.settings import Settings, beyond_text, plain_name
from raypool.batch.sources import Row
from raypool.batch.tally import outcome_of
from raypool.batch.text_files import Broken, Cells
from raypool.client import Client
from raypool.data import POOL_FAILURES, patiently, whole_answer
from raypool.errors import (
    TOWER_IS_TRAINED,
    BadRequestError,
    UnsupportedError,
    as_raypool_error,
    error_body,
)
from raypool.media.decode import key_of
from raypool.protocol.media import KEEP_IN_CACHE, Modality
from raypool.protocol.pool import ResolvedModel
from raypool.results import Source


@dataclass
class Result:
    """What became of one input row."""

    record: Record
    rows: list[Cells]
    """Embeddings have an output row for each item."""
    sources: list[Source] = field(default_factory=list)
    has_drawn: bool = False
    """Whether the row had a PDF's page, and so depends on `--dpi`."""


@dataclass(frozen=True)
class Work:
    """Everything that a job's workers need to know, apart from the rows themselves."""

    settings: Settings
    resolved: ResolvedModel
    fingerprint: str
    """The output's. A folder of embeddings keeps the one that it began with."""
    schema: pa.Schema

    async def do(self, client: Client, row: Row) -> Result:
        settings = self.settings
        cells = row.cells.cells if isinstance(row.cells, Broken) else row.cells
        common = {"page": row.page} | {n: cells.get(plain_name(n)) for n in settings.columns.keep}
        reader = CellReader(row.folder, self.resolved.config.media, settings.dpi)
        hash, sources = row.hash(settings.columns.read), list[Source]()
        try:
            if isinstance(row.cells, Broken):
                raise BadRequestError(row.cells.cause)
            prompt = settings.prompt if settings.kind == "answers" else settings.prompt or ""
            request = request_of(cells, settings.columns, prompt)
            files = await reader.read([(kind, holder["url"]) for kind, holder in request.holders])
            handlers = {"answers": self._answer, "vectors": self._vector, "embeddings": self._embed}
            results = await handlers[settings.kind](client, request, files, sources)
        except POOL_FAILURES:
            raise
        except Exception as error:
            failure = as_raypool_error(error)
            results = [{"error": str(failure), "response": json.dumps(error_body(failure))}]
        outcome = outcome_of(results[0].get("error"), results[0].get("finish_reason"))
        record = Record(
            row.file, row.id, hash, reader.versions, outcome, row.pages_in(reader.versions)
        )
        rows = [result | common | {"id": row.id} for result in results]
        return Result(record, rows, sources, reader.has_drawn)

    async def _answer(
        self, client: Client, request: Request, files: list[bytes], sources: list[Source]
    ) -> list[Cells]:
        request.put_in(files)
        params = self._params_of(request)
        if params.get("n") in (None, 1):  # vLLM gives no more than one greedy answer
            params = {"temperature": 0} | params
        is_whole = "response" in {*self.schema.names} - {*self.settings.columns.keep}
        if beyond_text(request.params) and not is_whole:
            cause = "the row asks for more than this output holds; use a new --output"
            raise BadRequestError(cause)
        answer = await whole_answer(client, request.messages, params)
        sources += answer.trace.sources
        response = answer.to_json(indent=None, warnings=False) if is_whole else None
        return [{"text": answer.text, "response": response, **answer.counts}]

    async def _vector(
        self, client: Client, request: Request, files: list[bytes], sources: list[Source]
    ) -> list[Cells]:
        request.put_in(files)
        messages = [*map(without_empty_text, request.messages)]
        if unused := sorted(request.params.keys() - {"model"}):
            raise BadRequestError(
                f"the row's body sets {unused[0]}; only --params sets such fields"
            )
        if instruction := self.settings.instruction:
            if any(message.get("role") == "system" for message in messages):
                raise BadRequestError("the row has a system message; leave out --instruction")
            messages.insert(0, {"role": "system", "content": instruction})
        embed = partial(client.embed_async, [messages], **self._params_of(request))
        (pooled,) = await patiently(embed)
        sources += pooled.trace.sources
        return [{"vector": pooled.data, "prompt_tokens": pooled.prompt_tokens}]

    def _params_of(self, request: Request) -> dict[str, Any]:
        """The job's parameters, overridden by the row's own."""
        own = {**request.params}
        if not self.resolved.config.engine.args.get("enable_lora"):
            own.pop("model", None)  # the job's config names the only one
        caching = {} if self.settings.keeps_cache else {KEEP_IN_CACHE: False}
        return self.settings.params | caching | own

    async def _embed(
        self, client: Client, request: Request, files: list[bytes], sources: list[Source]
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
            encode = partial(client.encode_async, own, modality=modality, return_rows=True)
            found[modality] = iter(await patiently(encode))
        images = [next(found[kind]) for kind in kinds]
        if any(image.tower for image in images):
            raise UnsupportedError(TOWER_IS_TRAINED)
        sources += [image.source for image in images]
        # The pool's key may be another, as it depends on what the pool has preloaded.
        keys = [
            key_of(self.resolved.fingerprint_for(kind, self.fingerprint), file, kind)
            for file, kind in zip(files, kinds, strict=True)
        ]
        return [
            {"index": index, "key": keys[index], "layout": asdict(image.layout), "rows": image.rows}
            for index, image in enumerate(images)
        ]
