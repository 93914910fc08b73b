"""What must stay the same for a job to add to an output folder."""

import json
import math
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
from raypool.protocol.keys import digest, fingerprint
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Measurement
from raypool.storage.formats import stored_file
from raypool.storage.model_files import folder_digests, projector_digest
from raypool.storage.provenance import check_measurement, check_settings
from raypool.supervisor import cluster
from raypool.vllm_compat.options import NO_EFFECT

CONFIG = "config"
_TRAINED, _SAMPLING = "checksum of trained weights", "sampling parameters"
_RAISED = "raised limits on the length"
_LIMITS = ("max_completion_tokens", "max_tokens")
_RECORDED_LATER = ("dpi", "media.page_dpi", _TRAINED)
"""The entries that a folder may lack, and then takes from its next run."""
# These do not change the answers, and may differ when a job resumes.
_FREE_ARGS = (
    *("block_size", "cpu_offload", "cudagraph", "compilation_", "disable_log", "enable_log"),
    *("enable_chunked", "enable_prefix", "enforce_eager", "gpu_memory", "kv_cache_memory"),
    *("max_num_", "num_gpu_blocks", "pipeline_parallel", "tensor_parallel"),
    *("download_dir", "hf_token", "served_model_name", "ssl_", *NO_EFFECT),
    *("disable_fastapi_docs", "enable_offline_docs", "enable_scale_out", "trust_request_mm"),
)


def check(output: Output, manifest: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Raise if the folder was made with other settings than these."""
    for name, value in json.loads(json.dumps(identity, default=str)).items() if manifest else ():
        if (was := manifest.get(name, value if name in _RECORDED_LATER else None)) != value:
            cause = f"the {name} changed ({was}, now {value})"
            if name == FINGERPRINT:
                cause = "the model's weights, or encoder.options, changed"
            raise JobError(
                f"{output.folder} was made with other settings: {cause}. "
                "Use another --output, or delete this one"
            )


def check_job_identity(
    settings: Settings, output: Output, manifest: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the manifest's entries for these settings. Raises if the folder has others.

    The folder keeps its first limit on an answer's length. `--retry-cut` allows any higher one,
    and later runs may then use that too.
    """
    identity, was = job_identity(settings), manifest.get(_SAMPLING, {})
    limit, raised = _length_limit(settings.params), manifest.get(_RAISED, [])
    is_raised = limit > _length_limit(was) and (settings.retry_cut or str(limit) in raised)
    if is_raised:
        others = {name: value for name, value in settings.params.items() if name not in _LIMITS}
        identity[_SAMPLING] = others | {name: was[name] for name in _LIMITS if name in was}
    check(output, manifest, identity | {"dpi": settings.dpi})
    return identity | ({_RAISED: sorted({*raised, str(limit)})} if is_raised else {})


def _length_limit(params: Mapping[str, Any]) -> float:
    return next(filter(None, map(params.get, _LIMITS)), math.inf)


def job_identity(settings: Settings) -> dict[str, Any]:
    # Older folders have no entries for clips.
    columns = {
        k: v for k, v in asdict(settings.columns).items() if v or k not in ("video", "audio")
    }
    return {
        "command": settings.kind,
        "columns": columns,
        "prompt": settings.prompt,
        _SAMPLING: settings.params,
    } | ({"instruction": settings.instruction} if settings.kind == "vectors" else {})


def answers_identity(
    resolved: ResolvedModel,
    trained: str | None,
    adapters: Mapping[str, str],
    output: Output,
    manifest: Mapping[str, Any],
) -> dict[str, Any]:
    """The manifest's entries for a pool that answers. Raises if the folder has others.

    `trained` is the checksum of the pool's weights, if a trainer has changed them. `adapters` has
    the digest of each adapter that the job may use.
    """
    args = _portable_args(resolved.config)
    identity = {"engine.args": args, FINGERPRINT: resolved.fingerprint, _TRAINED: trained}
    loaded = {f"adapter {name}": digest for name, digest in adapters.items()}
    identity |= loaded
    if manifest:
        was: dict[str, Any] = {**loaded, **manifest}
        # An argument may since have become free.
        was["engine.args"] = _deciding(was.get("engine.args", {}))
        if is_old_fingerprint(old := was.get(FINGERPRINT, "")) and is_this_encoder(old, resolved):
            was[FINGERPRINT] = resolved.fingerprint
        check(output, was, identity)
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


def _portable_args(config: Config) -> dict[str, Any]:
    args = {name: _portable(value) for name, value in _deciding(config.engine.args).items()}
    if modules := args.get("lora_modules"):
        args["lora_modules"] = {m["name"]: folder_digests(m["path"]) or m["path"] for m in modules}
    return args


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
    identity = {"processor": config.processor, "encoder.backend": config.encoder.backend}
    return identity | {"media.page_dpi": config.media.page_dpi}


def config_digest(config: Config) -> str:
    """A hash of all in a config, and in the files that it names, that may change the results."""
    config = cluster.as_started(config)
    model = folder_digests(config.model) or config.model
    options = config.encoder.options | projector_digest(config)
    return fingerprint({"model": model, "args": _portable_args(config), "options": options})
