"""A table that has left the input keeps its rows, except those whose ids another table now has."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

from raypool.batch.output import Origin, Output
from raypool.storage.formats import stamp_of


def drop_replaced(output: Output, gone: Mapping[str, Origin]) -> int:
    """From these parts, once all the others are written. Returns how many rows it dropped."""

    def ids_of(name: str) -> list[str]:
        return output.read(name, ["id"])["id"].to_pylist()

    old, replaced = {name: {*ids_of(name)} for name in gone}, set[str]()
    every_old = set[str]().union(*old.values())
    for name in {*output.names()} - gone.keys() if gone else ():
        replaced |= every_old.intersection(ids_of(name))
    return sum(_drop(output, name, gone[name], replaced) for name in gone if old[name] & replaced)


def _drop(output: Output, name: str, origin: Origin, ids: set[str]) -> int:
    table = output.read(name)
    stays, stamp = [id not in ids for id in table["id"].to_pylist()], stamp_of(table.schema)
    if not any(stays):
        (output.folder / name).delete()
        return len(origin.outcomes)
    # Embeddings have a row for each image of a record.
    places = table["index"].to_pylist() if stamp["format"] == "embeddings" else [0] * len(table)
    records = [each for each, place in zip(stays, places, strict=True) if not place]
    hashes = json.loads(stamp.get("origin", "{}")).get("hashes", ())
    # With no version, its rows are compared one by one if the table comes back.
    left = replace(
        origin,
        version=None,
        hashes=[*compress(hashes, records)],
        outcomes="".join(compress(origin.outcomes, records)),
    )
    kept = {k: v for k, v in stamp.items() if k in ("format", "fingerprint", "encoder")}
    output.write(name, table.filter(stays), left, **kept)
    return records.count(False)
