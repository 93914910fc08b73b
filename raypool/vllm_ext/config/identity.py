"""Pins what each machine would otherwise decide for itself, and names the result."""

from importlib.metadata import version
from pathlib import Path

from vllm import envs

from raypool.config import Config
from raypool.core.keys import fingerprint
from raypool.errors import BadRequestError, ConfigError
from raypool.media.decode import DECODE_POLICY, Decoding
from raypool.media.rows import dtype_name
from raypool.storage.model_files import folder_digests, local_files, projector_digest
from raypool.types import Resolved
from raypool.vllm_ext.config.args import model_config, serve_args
from raypool.vllm_ext.config.support import check_parsers, check_supported, deepstack_levels


def resolve(config: Config, uses_model_processor: bool) -> Resolved:
    """Pins this machine's dtype and today's revision. Call it where the tower runs."""
    model = model_config(config)
    max_items = check_supported(model, uses_model_processor)
    check_parsers(serve_args(config))
    revision = getattr(model.revision, "resolved", model.revision)
    pinned = config.with_engine_args(dtype=dtype_name(model.dtype), revision=revision)
    return Resolved(
        config=pinned,
        fingerprint=encoder_fingerprint(pinned),
        has_tower=model.is_multimodal_model,
        width=model.get_inputs_embeds_size() * (1 + deepstack_levels(model)),
        vocab_size=model.get_vocab_size(),
        needs_grid=model.uses_mrope and model.is_multimodal_model,
        max_model_len=model.max_model_len,
        max_items=max_items or {"image": config.media.max_images},
        decoders=_decoders(config),
        uses_model_processor=uses_model_processor,
        value_bytes=model.dtype.itemsize,
        files=local_files(pinned),
        alias=encoder_fingerprint(pinned, by_times=True),
    )


def weights_fingerprint(pinned: Config, by_times: bool = False) -> str:
    """Covers what decides the tower's function."""
    names = (
        "dtype",
        "revision",
        "code_revision",
        "load_format",
        "model_impl",
        "mm_device_do_normalize",
    )
    prefixes = ("hf_overrides", "hf_config", "quantization", "mm_encoder_attn", "mm_encoder_fp8")
    args = {k: v for k, v in pinned.engine.args.items() if k in names or k.startswith(prefixes)}
    content = None if by_times else folder_digests(pinned.model)
    return fingerprint(
        {
            "model": content or pinned.model,
            "files": [] if content else _sizes_and_times(Path(pinned.model)),
            "args": args,
            "versions": [version("vllm"), version("transformers")],
        }
    )


def encoder_fingerprint(pinned: Config, by_times: bool = False) -> str:
    """Covers everything between an image's file and its rows.

    With `by_times` it is format 1's, which knew a model folder by its path and its files' times.
    """
    return fingerprint(
        {
            "weights": weights_fingerprint(pinned, by_times),
            "backend": pinned.encoder.backend,
            "options": pinned.encoder.options | projector_digest(pinned),
            "processor": pinned.processor,
            "decode": [DECODE_POLICY, version("pillow"), *_decoding(pinned)],
        }
    )


def _decoders(config: Config) -> str:
    """Apart from the encoder's fingerprint, so that these leave the keys of images alone."""
    libraries = ("av", "opencv-python-headless", "soundfile", "soxr")
    found = {name: version(name) for name in libraries} | {"loader": envs.VLLM_VIDEO_LOADER_BACKEND}
    return fingerprint(found | {each: config.engine.media_io(each) for each in ("video", "audio")})


def _decoding(config: Config) -> list[dict[str, object]]:
    """Nothing for the defaults, whose fingerprint stored embeddings hold."""
    try:
        changed = Decoding.of(config.engine.media_io("image")).model_dump(exclude_defaults=True)
    except BadRequestError as error:
        raise ConfigError(f"engine.args.{error}") from None
    return [changed] if changed else []


def _sizes_and_times(folder: Path) -> list[tuple[str, int, int]]:
    files = sorted(filter(Path.is_file, folder.iterdir())) if folder.is_dir() else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
