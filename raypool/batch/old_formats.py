"""Works out the records of parts that were written in formats 1 to 3.

Formats 2 and 3 describe a part's input in its footer. Format 1 has only one digest of the whole
input, in its manifest. None of them has a hash of the media that a table names.
"""

import json
from collections.abc import Mapping
from functools import cache, cached_property
from itertools import chain, combinations, islice
from typing import Any

import pyarrow as pa
from blake3 import blake3

from raypool.batch.cell_files import FileVersion
from raypool.batch.header import candidates, find_header
from raypool.batch.inputs import Inputs
from raypool.batch.output import Output, Record
from raypool.batch.rows import as_text
from raypool.batch.settings import Settings
from raypool.batch.tables import Table
from raypool.batch.tally import outcome_of
from raypool.batch.text_files import head_of
from raypool.errors import JobError
from raypool.protocol.keys import fingerprint
from raypool.storage.formats import stamp_of

OLD_KEYS = ("parts of format 1", "rows per file")
"""The manifest's entries that are dropped once every part has been converted."""
_CHANGED = "changed"
"""The hash of cells that are known to differ from today's."""
_GUESSES, _HASHED_BYTES = 5000, 128 << 20


class OldParts:
    """Reads the records of a folder's older parts, with the help of the job's input."""

    def __init__(
        self, output: Output, manifest: Mapping[str, Any], inputs: Inputs, settings: Settings
    ) -> None:
        self._output, self._manifest, self._settings = output, manifest, settings
        self._tables = {table.name: table for table in inputs.tables}
        self._digest = cache(_digest)

    def records(self, name: str, schema: pa.Schema) -> list[Record]:
        columns = ["id", "error", "finish_reason" if self._settings.kind == "answers" else "index"]
        rows = [
            row for row in self._output.table(name, columns).to_pylist() if not row.get("index")
        ]
        records = [
            Record("", row["id"], None, [], outcome_of(row["error"], row.get("finish_reason")))
            for row in rows
        ]
        if own := stamp_of(schema).get("origin"):
            return self._described(records, json.loads(own))
        if origin := self._manifest.get(OLD_KEYS[0], {}).get(name):
            return self._described(records, origin)
        if not self._tables:
            return [r._replace(file=r.id, media=[FileVersion(r.id, None, None)]) for r in records]
        table = self._first_tables[int(name.split("-")[1])]
        cells = _CHANGED if self._was_misread(table) else None
        return [record._replace(file=table.name, cells=cells) for record in records]

    def _described(self, records: list[Record], origin: Mapping[str, Any]) -> list[Record]:
        if (name := origin["table"]) is None:
            files = (
                FileVersion(name, f"{size}:{mtime_ns}", hash)
                for (name, size, mtime_ns, *_), hash in zip(
                    origin["files"], origin["hashes"], strict=True
                )
            )
            pairs = zip(records, files, strict=True)
            return [r._replace(file=str(as_text(f.name)), media=[f]) for r, f in pairs]
        hashes = origin["hashes"] or [self._cells_of(name, origin["version"])] * len(records)
        file = str(as_text(name))
        return [r._replace(file=file, cells=h) for r, h in zip(records, hashes, strict=True)]

    def _cells_of(self, name: str, version: str | None) -> str | None:
        """For rows without hashes: whether their table is still the one of this version."""
        header = f":{line}" if (line := self._settings.header_line) else ""
        table = self._tables.get(name)
        return None if table is None or self._digest(table) + header == version else _CHANGED

    @cached_property
    def _first_tables(self) -> list[Table]:
        """Those that format 1 began with: the oldest, the first by name, or all but any few."""
        tables, counts = [*self._tables.values()], range(len(self._tables), 0, -1)
        by_age = sorted(tables, key=lambda table: table.location.info().mtime_ns)
        ends = (order[:n] for n in counts for order in (by_age, tables))
        any_few = chain.from_iterable(combinations(tables, n) for n in counts)
        for guess in chain(ends, islice(any_few, _GUESSES)):
            if fingerprint({t.name: self._digest(t) for t in guess}) == self._manifest["input"]:
                return sorted(guess, key=tables.index)
        raise JobError(
            f"{self._output.folder} has format 1, and the input changed in a way that it cannot "
            "follow. Run the job once on the tables that it began with, or use another --output"
        )

    def _was_misread(self, table: Table) -> bool:
        """Format 1's header was the line with the most known names, and then the most names."""
        if table.format != "csv" or not (head := head_of(table.location)):
            return False
        columns = self._settings.columns
        then = max(candidates(head, 0, columns), key=lambda c: (c.known, len({*c.names} - {""})))
        return then.index != find_header(head, columns, self._settings.header_line)[0]


def _digest(table: Table) -> str:
    """These formats knew a large table by its size and its two ends."""
    with table.location.system.open_input_file(table.location.path) as file:
        size, hasher, step = file.size(), blake3(), 1 << 20
        for start in range(0, size, step):
            if min(start, size - start) <= _HASHED_BYTES:
                hasher.update(file.read_at(min(step, size - start), start))
    return f"{size}:{hasher.hexdigest()}"
