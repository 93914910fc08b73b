"""Pins what each machine would otherwise decide for itself, and names the result."""

from importlib.metadata import version
from pathlib import Path

from raypool.config import Config
from raypool.core.keys import fingerprint
from raypool.engine.args import model_config
from raypool.errors import ConfigError
from raypool.media.decode import DECODE_POLICY
from raypool.media.rows import dtype_name


def pin(config: Config) -> Config:
    """The config with this machine's dtype and today's revision. Call it where the tower runs."""
    model = model_config(config)
    if not model.is_multimodal_model:
        raise ConfigError(f"model: {config.model} is text-only, so it has no vision tower to run")
    if model.is_encoder_decoder:
        raise ConfigError(
            f"model: {config.model} reads images by cross-attention, so there are no rows to splice"
        )
    revision = getattr(model.revision, "resolved", model.revision)
    return config.with_engine_args(dtype=dtype_name(model.dtype), revision=revision)


def weights_fingerprint(pinned: Config) -> str:
    """Covers what decides the tower's function."""
    names = ("dtype", "revision", "code_revision", "load_format", "model_impl")
    prefixes = ("hf_overrides", "hf_config", "quantization", "mm_encoder_attn", "mm_encoder_fp8")
    args = {k: v for k, v in pinned.engine.args.items() if k in names or k.startswith(prefixes)}
    return fingerprint(
        {
            "model": pinned.model,
            "files": _files(Path(pinned.model)),
            "args": args,
            "versions": [version("vllm"), version("transformers")],
        }
    )


def encoder_fingerprint(pinned: Config) -> str:
    """Covers everything between an image's file and its rows."""
    return fingerprint(
        {
            "weights": weights_fingerprint(pinned),
            "backend": pinned.encoder.backend,
            "options": pinned.encoder.options,
            "processor": pinned.processor,
            "decode": [DECODE_POLICY, version("pillow")],
        }
    )


def _files(folder: Path) -> list[tuple[str, int, int]]:
    """A local model has no revision. Sizes and times stand in, as hashing it could take minutes."""
    files = sorted(filter(Path.is_file, folder.iterdir())) if folder.is_dir() else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
