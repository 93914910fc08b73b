"""The Parquet formats that jobs write, as in docs/batch.md. Any change needs a new `VERSION`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import fs

from raypool.errors import ConfigError, describe
from raypool.protocol.media import MODALITIES, Key
from raypool.results import ImageLayout
from raypool.storage.files import Location
from raypool.storage.provenance import Provenance, StoredFile

VERSION = "4"
READABLE = ("1", "2", "3", VERSION)
ANSWERS = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int64(),
        "completion_tokens": pa.int64(),
        "error": pa.string(),
    }
)
RESPONSE = pa.field("response", pa.string())
"""The column after those of `ANSWERS`, if a job asks for more than they can hold."""
PAGE = pa.field("page", pa.int64())
"""The next column, if a job had a document among its files when it began."""
_LAYOUT = {
    "cost": pa.int64(),
    "tokens": pa.list_(pa.int64()),
    "mask": pa.list_(pa.bool_()),
    "grid": pa.list_(pa.int64()),
    "metadata": pa.string(),
}
EMBEDDINGS = pa.schema(
    {
        "id": pa.string(),
        "index": pa.int64(),
        "key": pa.string(),
        "layout": pa.struct(_LAYOUT),
        "rows": pa.large_list(pa.large_list(pa.float32())),
        "error": pa.string(),
    }
)
VECTORS = pa.schema(
    {
        "id": pa.string(),
        "vector": pa.list_(pa.float32()),
        "prompt_tokens": pa.int64(),
        "error": pa.string(),
    }
)
TOKEN_VECTORS = pa.field("vector", pa.list_(pa.list_(pa.float32())))
"""The column in place of that of `VECTORS`, if the model gives a vector for each token."""


def with_stamp(schema: pa.Schema, **fields: object) -> pa.Schema:
    """Return the schema with a stamp: these fields, as `raypool.*` keys of its metadata."""
    return schema.with_metadata({f"raypool.{name}": str(value) for name, value in fields.items()})


def stamp_of(schema: pa.Schema) -> dict[str, str]:
    pairs = ((name.decode(), value) for name, value in (schema.metadata or {}).items())
    return {n.removeprefix("raypool."): v.decode() for n, v in pairs if n.startswith("raypool.")}


def rows_cell(rows: NDArray[np.float32]) -> pa.Scalar:
    """Turn embeddings into a cell of the `rows` column, without a Python object for each number."""
    offsets = np.arange(len(rows) + 1) * rows.shape[1]
    inner = pa.LargeListArray.from_arrays(offsets, rows.reshape(-1))
    return pa.LargeListArray.from_arrays([0, len(rows)], inner)[0]


def modalities_of(embeddings: pa.Table) -> str:
    """List the table's modalities, for a file's stamp. A clip's metadata names its modality."""
    layouts = (layout for layout in embeddings["layout"] if layout.is_valid)
    tags = {layout["metadata"].as_py().partition(":")[0] for layout in layouts}
    return ",".join(sorted({tag if tag in MODALITIES else "image" for tag in tags}))


def stored_file(location: Location, schema: pa.Schema) -> StoredFile:
    """What the footer of a file of embeddings says about them."""
    stamp = stamp_of(schema)
    if stamp.get("format") != "embeddings":
        raise ConfigError(f"{location} was not written by `raypool embed`")
    if (version := stamp.get("format_version")) not in READABLE:
        raise ConfigError(f"{location} has format version {version}; upgrade raypool")
    try:
        if "encoder" not in stamp:
            return StoredFile(str(location), stamp["fingerprint"])
        held = tuple(each for each in MODALITIES if each in stamp["modalities"].split(","))
        provenance = Provenance.load(stamp["encoder"])
        return StoredFile(str(location), stamp["fingerprint"], provenance, held)
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{location} has damaged metadata: {describe(error)}") from None


def embedding_files(name: str) -> dict[Location, StoredFile]:
    """Read the footers of an output folder of `raypool embed`, or of a single file in it."""
    location = Location.of(name)
    files, found = [location], {}
    try:
        if location.info().type != fs.FileType.File:
            files = [location / f.base_name for f in location.entries() if f.extension == "parquet"]
        if not files:
            raise ConfigError(f"{location} holds no Parquet file")
        for location in files:
            schema = pq.read_schema(location.path, filesystem=location.system)
            found[location] = stored_file(location, schema)
    except ConfigError as error:
        raise ConfigError(f"cache.preload: {error}") from None
    except (OSError, pa.ArrowInvalid) as error:
        raise ConfigError(f"cache.preload: cannot read {location}: {error}") from None
    return found


def read_embeddings(location: Location) -> Iterator[tuple[Key, ImageLayout, NDArray[Any]]]:
    with pq.ParquetFile(location.path, filesystem=location.system) as file:
        for batch in file.iter_batches(1, columns=["key", "layout", "rows"]):
            if (key := batch["key"][0].as_py()) is not None:
                rows = batch["rows"][0].values
                values = rows.flatten().to_numpy().reshape(len(rows), -1)
                yield key, ImageLayout(**batch["layout"][0].as_py()), values
