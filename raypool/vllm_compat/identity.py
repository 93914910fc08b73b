"""Pins a model's dtype and revision for the whole pool, and computes its fingerprints."""

import json
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from vllm import envs

from raypool.config import Config
from raypool.errors import BadRequestError, ConfigError
from raypool.media.decode import DECODE_POLICY, Decoding
from raypool.media.rows import dtype_name
from raypool.protocol.keys import encoder_fingerprint, fingerprint
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Identity
from raypool.storage.model_files import (
    folder_digests,
    local_files,
    projector_digest,
    sizes_and_times,
)
from raypool.vllm_compat.args import model_config, serve_args
from raypool.vllm_compat.support import (
    check_chunking,
    check_parsers,
    check_supported,
    crowd_size,
    deepstack_levels,
)

_LOADING_ARGS = (
    *("revision", "code_revision", "load_format", "model_impl"),
    *("hf_overrides", "hf_config", "quantization"),
)
"""Prefixes of the engine arguments that decide which weights are loaded, and as what model."""
_TOWER_ARGS = ("dtype", "mm_device_do_normalize", "mm_encoder_attn", "mm_encoder_fp8")
"""Prefixes of the engine arguments that decide how the tower computes."""
_CLIP_DECODE_POLICY = 2
"""A version in every clip's key. Older keys are of clips that vLLM decoded; see `KeySearch`."""
_LIBRARIES = (
    *("raypool", "vllm", "transformers", "torch", "torchvision", "pillow", "pillow-heif"),
    *("av", "opencv-python-headless", "soundfile", "soxr"),
)


def resolve(config: Config, uses_model_processor: bool) -> ResolvedModel:
    """Check the model, and pin its dtype and its current revision.

    Call this where the tower runs, because the dtype depends on the machine.
    """
    model = model_config(config)
    max_items = check_supported(model, uses_model_processor)
    check_parsers(args := serve_args(config))
    check_chunking(model, args)
    revision = getattr(model.revision, "resolved", model.revision)
    pinned = config.with_engine_args(dtype=dtype_name(model.dtype), revision=revision)
    identity = identify(pinned)
    return ResolvedModel(
        config=pinned,
        fingerprint=encoder_fingerprint(identity),
        has_tower=model.is_multimodal_model,
        width=model.get_inputs_embeds_size() * (1 + deepstack_levels(model)),
        vocab_size=model.get_vocab_size(),
        needs_grid=model.uses_mrope and model.is_multimodal_model,
        max_model_len=model.max_model_len,
        max_items=max_items or {"image": config.media.max_images},
        decoders={
            modality: fingerprint(settings | {"decode policy": _CLIP_DECODE_POLICY})
            for modality, settings in identity.clip_settings.items()
        },
        uses_model_processor=uses_model_processor,
        crowd_size=crowd_size(model) if uses_model_processor else None,
        value_bytes=model.dtype.itemsize,
        files=local_files(pinned),
        identity=identity,
        model_digests=folder_digests(pinned.model),
        model_times=sizes_and_times(pinned.model),
    )


def identify(pinned: Config) -> Identity:
    """Collect everything that determines the embeddings.

    Stored embeddings record the result, so any setting that is added here must be absent by
    default.
    """
    settings = _args(pinned, _TOWER_ARGS)
    for name, value in (pinned.encoder.options | projector_digest(pinned)).items():
        # An option of a user's backend may be a secret, so only its hash is stored.
        settings[f"the hash of encoder.options.{name}"] = fingerprint({name: value})[:32]
    settings |= {
        "encoder.backend": pinned.encoder.backend,
        "processor": pinned.processor,
        "media_io_kwargs.image": _decoding(pinned),
        "decode policy": DECODE_POLICY,
    }
    video = {
        "media_io_kwargs.video": pinned.engine.media_io("video"),
        "VLLM_VIDEO_LOADER_BACKEND": envs.VLLM_VIDEO_LOADER_BACKEND,
    }
    audio = {"media_io_kwargs.audio": pinned.engine.media_io("audio")}
    return Identity(
        checkpoint=_checkpoint(pinned),
        settings=_as_stored(settings),
        clip_settings={"video": _as_stored(video), "audio": _as_stored(audio)},
        libraries={name: _version(name) for name in _LIBRARIES},
    )


def weights_fingerprint(pinned: Config) -> str:
    """Hash all that determines what the tower computes, including the libraries' versions."""
    return fingerprint(
        {
            "checkpoint": _checkpoint(pinned),
            "args": _args(pinned, _TOWER_ARGS),
            "versions": [version("vllm"), version("transformers")],
        }
    )


def _checkpoint(pinned: Config) -> str:
    model = folder_digests(pinned.model) or pinned.model
    return fingerprint({"model": model, "args": _args(pinned, _LOADING_ARGS)})


def _args(config: Config, prefixes: tuple[str, ...]) -> dict[str, Any]:
    args = config.engine.args.items()
    return {name: value for name, value in args if name.startswith(prefixes) and value is not None}


def _decoding(config: Config) -> dict[str, object]:
    """The settings for decoding images that differ from the defaults."""
    try:
        return Decoding.of(config.engine.media_io("image")).model_dump(exclude_defaults=True)
    except BadRequestError as error:
        raise ConfigError(f"engine.args.{error}") from None


def _as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    """Pass the settings through JSON, which has no tuples, so that they can equal a stored copy."""
    return json.loads(json.dumps(settings, default=repr))


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "not installed"
