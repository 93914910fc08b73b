"""What must stay the same for a job to add to an output folder."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raypool.batch.settings import Settings
from raypool.config import Config
from raypool.core.keys import digest
from raypool.storage.model_files import folder_digests
from raypool.vllm_ext.config.options import NO_EFFECT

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


def pool_identity(config: Config, fingerprint: str, answers: bool) -> dict[str, Any]:
    """From a started pool, whose dtype and revision are pinned."""
    args = {k: _portable(v) for k, v in config.engine.args.items() if not k.startswith(_FREE_ARGS)}
    if modules := args.get("lora_modules"):
        args["lora_modules"] = {m["name"]: folder_digests(m["path"]) or m["path"] for m in modules}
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
