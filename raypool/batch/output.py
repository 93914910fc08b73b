"""A job's output folder: a manifest that says which job it is, and the parts that are done.

Nothing is renamed. Parquet's footer is written last, so a part that has one is whole.
"""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from raypool.batch.plan import Plan
from raypool.batch.settings import Settings
from raypool.config import Config
from raypool.core.keys import digest
from raypool.errors import JobError
from raypool.storage.files import Location, retried
from raypool.storage.formats import VERSION, stamp_of, with_stamp
from raypool.vllm_ext.config.options import NO_EFFECT

MANIFEST = "_job.json"  # Parquet readers skip a name that begins with an underscore
# These do not change the answers, and may differ when a job resumes.
_FREE_ARGS = (
    *("block_size", "cpu_offload", "cudagraph", "compilation_", "disable_log", "enable_log"),
    *("enable_chunked", "enable_prefix", "enforce_eager", "gpu_memory", "kv_cache_memory"),
    *("max_num_", "num_gpu_blocks", "pipeline_parallel", "tensor_parallel"),
    *("download_dir", "hf_token", "served_model_name", "ssl_", *NO_EFFECT),
    *("disable_fastapi_docs", "enable_offline_docs", "enable_scale_out", "trust_request_mm"),
)


@dataclass(frozen=True)
class Tally:
    rows: int = 0
    errors: int = 0
    images: int = 0
    hits: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: n + getattr(other, name) for name, n in asdict(self).items()})


def job_identity(settings: Settings, plan: Plan) -> dict[str, Any]:
    return {
        "format version": VERSION,
        "command": settings.kind,
        "input": plan.digest,
        "columns": asdict(settings.columns),
        "prompt": settings.prompt,
        "sampling parameters": settings.params,
        "rows per file": plan.rows_per_part,
    }


def pool_identity(config: Config, fingerprint: str, answers: bool) -> dict[str, Any]:
    """From a started pool, whose dtype and revision are pinned."""
    args = {k: _portable(v) for k, v in config.engine.args.items() if not k.startswith(_FREE_ARGS)}
    return {"encoder fingerprint": fingerprint, "engine.args": args if answers else {}}


def _portable(value: Any) -> Any:
    """A file by its contents and a folder by its name, as each submit of a job moves them."""
    if isinstance(value, str) and value.startswith("/"):
        with suppress(OSError):
            return digest(path.read_bytes()) if (path := Path(value)).is_file() else path.name
    return value


def config_identity(config: Config) -> dict[str, Any]:
    """What can be compared before any weights are loaded."""
    return {"processor": config.processor, "encoder.backend": config.encoder.backend}


class Output:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def check(self, identity: Mapping[str, Any]) -> bool:
        """Whether the job has begun. Raises if the folder holds anything else."""
        if self.folder.info().type == fs.FileType.File:
            raise JobError(f"{self.folder} is a file; --output names a folder")
        if (manifest := self._manifest()) is None:
            names = (entry.base_name for entry in self.folder.entries())
            if other := next((n for n in names if n != MANIFEST and n[0] != "."), None):
                raise JobError(
                    f"{self.folder} holds {other}, which no job wrote; use an empty folder"
                )
            return False
        for name, value in json.loads(json.dumps(identity, default=str)).items():
            if (was := manifest.get(name)) != value:
                shown = "" if name in ("input", "encoder fingerprint") else f" ({was}, now {value})"
                raise JobError(
                    f"{self.folder} was made with other settings: the {name} changed{shown}. "
                    "Use another --output, or delete this one"
                )
        return True

    def claim(self, identity: Mapping[str, Any]) -> None:
        if not self.check(identity):
            (self.folder / MANIFEST).write(json.dumps(identity, indent=2, default=str).encode())

    def _manifest(self) -> dict[str, Any] | None:
        def read() -> Any:
            with self.folder.system.open_input_stream((self.folder / MANIFEST).path) as file:
                return json.loads(file.read())

        try:
            return retried(read)
        except (FileNotFoundError, ValueError):  # not yet written, or killed while it was
            return None

    def done(self, plan: Plan) -> dict[str, Tally]:
        present = {entry.base_name for entry in self.folder.entries()}
        names = [n for index in range(len(plan.inputs)) for n in plan.parts(index) if n in present]
        with ThreadPoolExecutor(16) as threads:
            tallies = zip(names, threads.map(self._tally, names), strict=True)
            return {name: tally for name, tally in tallies if tally}

    def _tally(self, name: str) -> Tally | None:
        part = self.folder / name
        try:
            stamp = stamp_of(retried(lambda: pq.read_schema(part.path, filesystem=part.system)))
        except pa.ArrowInvalid:
            return None
        return Tally(int(stamp["rows"]), int(stamp["errors"]))

    def read(self, name: str) -> pa.Table:
        part = self.folder / name
        return retried(lambda: pq.ParquetFile(part.path, filesystem=part.system).read())

    def write(self, name: str, table: pa.Table, **stamp: object) -> None:
        schema = with_stamp(table.schema, format_version=VERSION, **stamp)
        sink = pa.BufferOutputStream()
        pq.write_table(table.replace_schema_metadata(schema.metadata), sink, compression="zstd")
        (self.folder / name).write(sink.getvalue())
