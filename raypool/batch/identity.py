"""What must stay the same for a job to add to an output folder."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raypool.batch.output import FINGERPRINT, Output
from raypool.batch.settings import Settings
from raypool.config import Config
from raypool.errors import ConfigError, JobError
from raypool.migrations.fingerprints import is_old_fingerprint, is_this_encoder
from raypool.protocol.keys import digest
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Measurement
from raypool.storage.formats import stored_file
from raypool.storage.model_files import folder_digests
from raypool.storage.provenance import check_measurement, check_settings
from raypool.vllm_compat.options import NO_EFFECT

_TRAINED = "checksum of trained weights"
# These do not change the answers, and may differ when a job resumes.
_FREE_ARGS = (
    *("block_size", "cpu_offload", "cudagraph", "compilation_", "disable_log", "enable_log"),
    *("enable_chunked", "enable_prefix", "enforce_eager", "gpu_memory", "kv_cache_memory"),
    *("max_num_", "num_gpu_blocks", "pipeline_parallel", "tensor_parallel"),
    *("download_dir", "hf_token", "served_model_name", "ssl_", *NO_EFFECT),
    *("disable_fastapi_docs", "enable_offline_docs", "enable_scale_out", "trust_request_mm"),
)


def job_identity(settings: Settings) -> dict[str, Any]:
    # Older folders have no entries for clips.
    columns = {
        k: v for k, v in asdict(settings.columns).items() if v or k not in ("video", "audio")
    }
    return {
        "command": settings.kind,
        "columns": columns,
        "prompt": settings.prompt,
        "sampling parameters": settings.params,
    }


def answers_identity(
    resolved: ResolvedModel, trained: str | None, output: Output, manifest: Mapping[str, Any]
) -> dict[str, Any]:
    """The manifest's entries for a pool that answers. Raises if the folder has others.

    `trained` is the checksum of the pool's weights, if a trainer has changed them.
    """
    args = {k: _portable(v) for k, v in _deciding(resolved.config.engine.args).items()}
    if modules := args.get("lora_modules"):
        args["lora_modules"] = {m["name"]: folder_digests(m["path"]) or m["path"] for m in modules}
    identity = {"engine.args": args, FINGERPRINT: resolved.fingerprint, _TRAINED: trained}
    if manifest:
        # Formats 1 and 2 did not record training, and an argument may since have become free.
        was = {_TRAINED: trained, **manifest}
        was["engine.args"] = _deciding(was.get("engine.args", {}))
        if is_old_fingerprint(old := was.get(FINGERPRINT, "")) and is_this_encoder(old, resolved):
            was[FINGERPRINT] = resolved.fingerprint
        output.check(was, identity)
    return identity


def embeddings_identity(
    resolved: ResolvedModel, measurement: Measurement, output: Output
) -> dict[str, Any]:
    """The manifest's entries for a pool that embeds. Raises unless it could preload the folder."""
    with ThreadPoolExecutor(16) as threads:
        schemas = zip(names := output.names(), threads.map(output.schema, names), strict=True)
        whole = [(output.folder / name, schema) for name, schema in schemas if schema is not None]
    try:
        files = [stored_file(*each) for each in whole]
        check_settings(files, resolved)
        check_measurement(files, resolved, measurement)
    except ConfigError as error:
        raise JobError(f"{error}. Use another --output, or delete this one") from None
    # A file that is written again keeps its other rows, so the folder keeps its keys.
    return {"engine.args": {}, FINGERPRINT: files[0].fingerprint if files else resolved.fingerprint}


def _deciding(args: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in args.items() if not name.startswith(_FREE_ARGS)}


def _portable(value: Any) -> Any:
    """A file by its contents and a folder by its name, as each submit of a job moves them."""
    if isinstance(value, str) and value.startswith("/"):
        with suppress(OSError):
            return digest(path.read_bytes()) if (path := Path(value)).is_file() else path.name
    return value


def config_identity(config: Config) -> dict[str, Any]:
    """What can be compared before any weights are loaded."""
    return {"processor": config.processor, "encoder.backend": config.encoder.backend}
