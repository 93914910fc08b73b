"""Puts a run's results into their places in the output."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from raypool.batch.cell_files import FileVersion
from raypool.batch.ledger import Place
from raypool.batch.output import Output, Part, Record
from raypool.batch.plan import Plan
from raypool.batch.rows import as_text
from raypool.batch.sources import UNOPENED, FileSource
from raypool.batch.tally import CUT, FAILED
from raypool.batch.worker import Result
from raypool.storage.formats import TOKEN_VECTORS, rows_cell

_MAX_WAITING = {"answers": 16_384, "vectors": 1024, "embeddings": 64}
"""Replacements are written early once this many results wait, as they may span many parts."""


def mark_parts(plan: Plan, output: Output) -> None:
    """Store which rows still have an input. This also converts the parts of earlier formats."""
    for name in plan.cut_parts:
        part = output.folder / name
        part.system.move(part.path, (output.folder / f"_{name}.damaged").path)
    for name, records in plan.ledger.outdated_parts():
        output.write(name, output.read(name, records))


def prune_parts(plan: Plan, output: Output) -> int:
    """Delete the rows without an input, and count them. A damaged document keeps its own."""
    documents = (source for source in plan.sources if isinstance(source, FileSource))
    spared, pruned = {each.name for each in documents if each.pages == UNOPENED}, 0
    for name in plan.ledger.without_input():
        part = output.read(name)
        pairs = zip(part.records, part.spans, strict=True)
        kept = [
            (record, span) for record, span in pairs if record.in_input or record.file in spared
        ]
        output.write(name, _taken(part.table, kept, part.stamp))
        pruned += len(part.records) - len(kept)
    return pruned


class Writer:
    """Collects results, and writes a part once all the rows that it waits for have come."""

    def __init__(self, plan: Plan, output: Output, stamp: dict[str, str]) -> None:
        self._output, self._schema, self._stamp = output, plan.schema, stamp
        self._left = plan.ledger.todo_by_part()
        self._existing = self._left.keys() & {*output.names()}
        self._waiting = defaultdict[str, dict[int, Result]](dict)
        self.saved = Counter[str]()
        """The outcomes of this run's rows, as the output now holds them."""
        self.replaced = 0
        """How many rows have changed, and so have lost their old answers."""
        self.retry_failure: str | None = None
        """Why a try to lengthen a cut answer failed, if one did."""

    def add(self, results: Iterable[tuple[Place, Result]]) -> None:
        for (part, slot), result in results:
            self._waiting[part][slot] = result
            self._left[part] -= 1
        is_full = sum(map(len, self._waiting.values())) > _MAX_WAITING[self._stamp["format"]]
        for part in [*self._waiting]:
            if not self._left[part] or (is_full and part in self._existing):
                self._write(part)

    def close(self) -> None:
        """Write all that has come, even if its parts are not full."""
        for part in [*self._waiting]:
            self._write(part)

    def _write(self, name: str) -> None:
        results = dict(sorted(self._waiting[name].items()))
        rows = [row for result in results.values() for row in result.rows]
        columns = [_column([row.get(f.name) for row in rows], f) for f in self._schema]
        records = [result.record for result in results.values()]
        part = Part(pa.Table.from_arrays(columns, schema=self._schema), records, self._stamp)
        replaced = 0
        if name in self._existing:
            old = self._output.read(name)
            part = _merged(old, part, [*results])
            records = [part.records[slot] for slot in results]
            for record, result in zip(records, results.values(), strict=True):
                if record is not result.record and result.record.outcome == FAILED:
                    self.retry_failure = result.rows[0]["error"]
            replaced = sum(not _is_same(old.records[n], part.records[n]) for n in results)
        self._output.write(name, part)
        del self._waiting[name]
        self.saved.update(record.outcome for record in records)
        self.replaced += replaced


def _merged(old: Part, new: Part, slots: list[int]) -> Part:
    """The old part, with the new part's records in these slots."""
    pairs, offset = [*zip(old.records, old.spans, strict=True)], len(old.table)
    for slot, record, span in zip(slots, new.records, new.spans, strict=True):
        # An answer that was cut short is worth more than a failure to make it longer.
        was = old.records[slot]
        is_retry = was.outcome == CUT and record.outcome in (CUT, FAILED) and _is_same(was, record)
        if not is_retry or _length(new, span.start) > _length(old, slot):
            pairs[slot] = record, range(span.start + offset, span.stop + offset)
    return _taken(pa.concat_tables([old.table, new.table]), pairs, old.stamp | new.stamp)


def _length(part: Part, row: int) -> int:
    return part.table["completion_tokens"][row].as_py() or 0


def _is_same(was: Record, now: Record) -> bool:
    """Whether nothing shows that the two were made from different cells or media."""

    def is_same(old: FileVersion, new: FileVersion) -> bool:
        return old.hash in (None, new.hash) or (not new.hash and new.stamp in (None, old.stamp))

    files = {version.name: version for version in now.media}
    return was.cells in (None, now.cells) and all(
        is_same(v, files.get(v.name, v)) for v in was.media
    )


def _taken(table: pa.Table, pairs: list[tuple[Record, range]], stamp: dict[str, str]) -> Part:
    rows = pa.array([row for _, span in pairs for row in span], pa.int64())
    return Part(table.take(rows), [record for record, _ in pairs], stamp)


def _column(values: list[Any], field: pa.Field) -> pa.Array:
    if field.type in (pa.string(), pa.large_string()):
        values = [*map(as_text, values)]
    elif any(hasattr(value, "ndim") for value in values) and field.name == "rows":
        values = [None if value is None else rows_cell(value) for value in values]
    elif field == TOKEN_VECTORS:
        values = [None if value is None else [*value] for value in values]
    return pa.array(values, field.type)
