"""From `encoder.backend` to an instance. Built-in backends are imported late, as they are heavy."""

import inspect
from pkgutil import resolve_name
from typing import Any

from raypool.config import Config
from raypool.encoders.base import EncoderBackend
from raypool.errors import ConfigError, describe, suggestion
from raypool.types import Resolved

_BUILTIN = {
    "vllm": "raypool.encoders.vllm_backend:VllmBackend",
    "transformers": "raypool.encoders.transformers_backend:TransformersBackend",
    "embeddings": "raypool.encoders.embeddings_backend:EmbeddingsBackend",
}


def create_backend(resolved: Resolved) -> EncoderBackend:
    config = resolved.config
    name, options = config.encoder.backend, config.encoder.options
    if config.processor and name not in ("vllm", "transformers"):
        raise ConfigError(f"processor: the {name} backend does not use it; see encoder.options")
    kind = _import(_BUILTIN.get(name, name))
    supplied = _supplied(config, resolved.width)
    _check_options(kind, options, supplied)
    if name == "transformers" and "model" not in options:
        options = {"revision": config.engine.args.get("revision"), **options}
    return kind(config.model, **options, **supplied)


def _supplied(config: Config, width: int) -> dict[str, Any]:
    """What a built-in backend takes from the rest of the config."""
    dtype = config.engine.args["dtype"]
    by_backend: dict[str, dict[str, Any]] = {
        "vllm": {"config": config},
        "transformers": {"dtype": dtype, "processor": config.processor},
        "embeddings": {"dtype": dtype, "width": width},
    }
    return by_backend.get(config.encoder.backend, {})


def _import(path: str) -> type[EncoderBackend]:
    try:
        kind = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"encoder.backend: cannot import {path}: {describe(error)}") from error
    if not (isinstance(kind, type) and issubclass(kind, EncoderBackend)):
        raise ConfigError(f"encoder.backend: {path} is not a subclass of raypool.EncoderBackend")
    return kind


def _check_options(kind: type, options: dict[str, Any], supplied: dict[str, Any]) -> None:
    _, *parameters = inspect.signature(kind).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [parameter.name for parameter in parameters if parameter.name not in supplied]
    for name in options:
        if name not in known:
            hint = suggestion(name, known) or f"; it takes {', '.join(known) or 'none'}"
            raise ConfigError(f"encoder.options.{name}: not an option of this backend{hint}")
