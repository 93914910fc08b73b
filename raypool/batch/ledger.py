"""The output's records, and where each row that is left will go, in a temporary database.

The database spills to the disk, so a job's memory does not grow with its rows.
"""

import json
import sqlite3
from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

from raypool.batch.output import Record
from raypool.batch.tally import FAILED

_SCHEMA = """
CREATE TABLE stored (
    part TEXT, slot INT, file TEXT, id TEXT, cells TEXT, outcome TEXT, record TEXT,
    was_in_input INT, is_in_input INT DEFAULT 0, is_edited INT, is_changed INT DEFAULT 0,
    PRIMARY KEY (part, slot));
CREATE INDEX by_row ON stored (file, id, is_in_input, cells);
CREATE TABLE todo (
    source INT, number INT, file TEXT, id TEXT, part TEXT, slot INT, PRIMARY KEY (source, number));
"""


class Place(NamedTuple):
    """The position of a record in the output."""

    part: str
    slot: int


class Ticket(NamedTuple):
    """The position of a row in the input: its source's index, and its own in that source."""

    source: int
    number: int


class Ledger:
    """Pairs the input's rows with the output's records. Each record pairs with at most one row."""

    def __init__(self) -> None:
        self._run = (database := sqlite3.connect("", check_same_thread=False)).execute
        self.close = database.close
        database.executescript(_SCHEMA)

    def add_part(self, part: str, records: list[Record], is_old: bool) -> None:
        for slot, r in enumerate(records):
            row = part, slot, r.file, r.id, r.cells, r.outcome, json.dumps(r), r.in_input, is_old
            self._run("INSERT INTO stored VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, ?, 0)", row)

    def any_of(self, file: str) -> Record | None:
        """The newest record of this file."""
        query = "SELECT record FROM stored WHERE file = ? ORDER BY rowid DESC LIMIT 1"
        found = self._run(query, [file]).fetchone()
        return Record.load(json.loads(found[0])) if found else None

    def count(self, file: str) -> int:
        """How many records this file has."""
        return self._run("SELECT COUNT(*) FROM stored WHERE file = ?", [file]).fetchone()[0]

    def pair_same(self, file: str, id: str, cells: str | None) -> tuple[Place, Record] | None:
        """Pair a row with a record that has this hash of its cells."""
        return self._pair("cells IS ?", file, id, cells)

    def pair_changed(self, file: str, id: str) -> tuple[Place, Record] | None:
        """Pair a row with any record of its id. Call this after `pair_same` for every row."""
        found = self._pair("TRUE", file, id)
        if not found and id == f"{file}#page=1":  # a document that did not open had one row
            return self._pair("outcome = ?", file, file, FAILED)
        return found

    def _pair(self, condition: str, *values: str | None) -> tuple[Place, Record] | None:
        where = f"file = ? AND id = ? AND is_in_input = 0 AND {condition}"
        query = f"SELECT part, slot, record FROM stored WHERE {where} LIMIT 1"
        if not (found := self._run(query, values).fetchone()):
            return None
        self._run("UPDATE stored SET is_in_input = 1 WHERE part = ? AND slot = ?", found[:2])
        return Place(*found[:2]), Record.load(json.loads(found[2]))

    def edit(self, place: Place, record: Record) -> None:
        query = "UPDATE stored SET record = ?, is_edited = 1 WHERE part = ? AND slot = ?"
        self._run(query, [json.dumps(record), *place])

    def mark_changed(self, place: Place) -> None:
        """Until it is replaced, this record's answer is for an input that is no longer there."""
        self._run("UPDATE stored SET is_changed = 1 WHERE part = ? AND slot = ?", place)

    def outdated_parts(self) -> Iterator[tuple[str, list[Record]]]:
        """Each part whose file lacks what the pairing has found, with its true records."""
        flag = "(is_in_input AND NOT is_changed)"
        outdated = f"SELECT DISTINCT part FROM stored WHERE is_edited OR was_in_input != {flag}"
        for (part,) in self._run(outdated).fetchall():
            query = f"SELECT record, {flag} FROM stored WHERE part = ? ORDER BY slot"
            found = ((Record.load(json.loads(r)), bool(f)) for r, f in self._run(query, [part]))
            yield part, [record._replace(in_input=is_in) for record, is_in in found]

    def without_input(self) -> dict[str, int]:
        """By part, the number of records that no row has paired with."""
        return dict(self._run("SELECT part, COUNT(*) FROM stored WHERE NOT is_in_input GROUP BY 1"))

    def add_todo(self, ticket: Ticket, file: str, id: str, place: Place | None = None) -> None:
        row = *ticket, file, id, *(place or (None, None))
        self._run("INSERT INTO todo VALUES (?, ?, ?, ?, ?, ?)", row)

    def unplaced(self) -> Iterator[tuple[Ticket, str, str]]:
        """The rows that have no place yet, in the input's order, each with its file and id."""
        query = "SELECT * FROM todo WHERE (source, number) > (?, ?) AND part IS NULL"
        last = (-1, -1)
        while page := self._run(f"{query} ORDER BY source, number LIMIT 1000", last).fetchall():
            yield from ((Ticket(*row[:2]), row[2], row[3]) for row in page)
            last = page[-1][:2]

    def set_place(self, ticket: Ticket, place: Place) -> None:
        query = "UPDATE todo SET part = ?, slot = ? WHERE source = ? AND number = ?"
        self._run(query, [*place, *ticket])

    def place_of(self, ticket: Ticket) -> Place:
        query = "SELECT part, slot FROM todo WHERE source = ? AND number = ?"
        return Place(*self._run(query, ticket).fetchone())

    def todo_by_part(self) -> dict[str, int]:
        return dict(self._run("SELECT part, COUNT(*) FROM todo GROUP BY part"))

    def tickets(self) -> Iterator[Ticket]:
        return starmap(Ticket, self._run("SELECT source, number FROM todo ORDER BY 1, 2"))
