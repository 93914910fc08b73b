"""Recognises the fingerprints of formats 1 and 2, which included the versions of libraries.

A folder of those formats records one hash, and not what went into it. This module computes that
hash again from a pool's own settings, for each version that those releases could run with. The
formula must never change, because stored folders hold its results.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from raypool.protocol.keys import FINGERPRINT_PREFIX, fingerprint
from raypool.protocol.pool import ResolvedModel
from raypool.vllm_compat.names import Flag

_DTYPES = ("float32", "bfloat16", "float16")
_VLLM_BUILDS = ("", "+cpu", "+cu126", "+cu128", "+cu129", "+cu130")
_TRANSFORMERS = [f"5.{minor}.{patch}" for minor in range(25, 41) for patch in range(5)]
_PILLOW = [f"{major}.{minor}.{fix}" for major in (13, 14, 15) for minor in range(5) for fix in "01"]
_DECODERS = {
    "av": (
        *("18.1.1", "18.1.0", "18.0.0", "17.1.0", "17.0.1", "17.0.0", "16.1.0", "16.0.1"),
        *("16.0.0", "15.1.0", "15.0.0", "14.4.0", "14.3.0", "14.2.0", "14.1.0", "14.0.1"),
        *("14.0.0", "13.1.0", "13.0.0", "12.3.0", "12.2.0", "12.1.0", "12.0.0"),
    ),
    "opencv-python-headless": ("5.1.0.95", "5.0.0.93", "4.14.0.94", "4.13.0.92", "4.13.0.90"),
    "soundfile": ("0.14.0", "0.13.1", "0.13.0", "0.12.1"),
    "soxr": ("1.2.0", "1.1.0", "1.0.0", "0.5.0.post1", "0.5.0", "0.4.0", "0.3.7"),
}
"""The decoders' versions, newest first. Format 2's release was tested with the first of each."""
_WEIGHTS_ARGS = (
    *("dtype", "revision", "code_revision"),
    *("load_format", "model_impl", "mm_device_do_normalize"),
)
_WEIGHTS_PREFIXES = (
    *("hf_overrides", "hf_config", "quantization"),
    *("mm_encoder_attn", "mm_encoder_fp8"),
)


def is_old_fingerprint(stored: str) -> bool:
    """Whether the fingerprint was computed as in formats 1 and 2."""
    return not stored.startswith(FINGERPRINT_PREFIX)


def old_differences(stored: str, resolved: ResolvedModel) -> list[str]:
    """How the encoder with this old fingerprint differs from the pool's, as far as a hash tells."""
    if is_this_encoder(stored, resolved):
        return []
    own = resolved.config.engine.args[Flag.DTYPE]
    for dtype in _DTYPES:
        if dtype != own and is_this_encoder(stored, resolved, dtype=dtype):
            return [f"dtype was {dtype}, and is now {own}"]
    unknown = (
        "the model's weights, processor, encoder.backend, encoder.options or "
        "media_io_kwargs.image differ. Formats 1 and 2 record only one hash of them all, "
        "so they do not serve a fine-tune either"
    )
    return [unknown]


def is_this_encoder(stored: str, resolved: ResolvedModel, **other_args: Any) -> bool:
    """Whether an old release gave this fingerprint to the pool's weights and settings.

    `other_args` replace the pool's engine arguments, to find out what differs.
    """
    return stored in _fingerprints(resolved, resolved.config.engine.args | other_args)


def _fingerprints(resolved: ResolvedModel, engine_args: dict[str, Any]) -> Iterator[str]:
    config, identity = resolved.config, resolved.identity
    settings, installed = identity.settings, identity.libraries
    args = {
        name: value
        for name, value in engine_args.items()
        if name in _WEIGHTS_ARGS or name.startswith(_WEIGHTS_PREFIXES)
    }
    # Format 1 identified a local model by its path and file times, and format 2 by its content.
    models: list[dict[str, Any]] = [{"model": config.model, "files": resolved.model_times}]
    if resolved.model_digests:
        models.append({"model": resolved.model_digests, "files": []})
    options = dict(config.encoder.options)
    if projector := resolved.files.get(str(options.get("projector"))):
        options["projector"] = projector
    _, plus, build = installed["vllm"].partition("+")
    builds = dict.fromkeys([*_VLLM_BUILDS, plus + build])
    transformers = dict.fromkeys([installed["transformers"], *_TRANSFORMERS])
    pillows = dict.fromkeys([installed["pillow"], *_PILLOW])
    decoding = [changed] if (changed := settings["media_io_kwargs.image"]) else []
    for build, version, model in product(builds, transformers, models):
        weights = fingerprint(model | {"args": args, "versions": [f"0.35.0{build}", version]})
        for pillow in pillows:
            yield fingerprint(
                {
                    "weights": weights,
                    "backend": config.encoder.backend,
                    "options": options,
                    "processor": config.processor,
                    "decode": [settings["decode policy"], pillow, *decoding],
                }
            )


def decoder_hashes(resolved: ResolvedModel) -> list[str]:
    """Return the hashes that format 2 may have appended to a clip's fingerprint, likeliest first.

    No folder records that hash, so the right one can only be found by hashing a clip's own file.
    """
    clips, installed = resolved.identity.clip_settings, resolved.identity.libraries
    settings = {
        "loader": clips["video"]["VLLM_VIDEO_LOADER_BACKEND"],
        "video": clips["video"]["media_io_kwargs.video"],
        "audio": clips["audio"]["media_io_kwargs.audio"],
    }
    # The installed version is as likely as the tested one, and each older one is less so.
    ages = [
        {version: age for age, version in enumerate(versions)} | {installed[name]: 0}
        for name, versions in _DECODERS.items()
    ]
    choices = sorted(product(*ages), key=lambda each: sum(map(dict.__getitem__, ages, each)))
    return [fingerprint(dict(zip(_DECODERS, each, strict=True)) | settings) for each in choices]
